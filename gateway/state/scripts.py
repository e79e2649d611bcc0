"""The Lua that Redis runs. It only adds and compares: every limit is worked out by the policies.

Each script is atomic, and safe to run twice. A gateway states what it holds as totals rather than
as changes, so nothing drifts, and what a dead gateway held stops counting with its heartbeat.
"""

PREFIX = "tidegate:v1:"
GATEWAYS = PREFIX + "gateways"
DRAINED = PREFIX + "drained"
ALIVE_SECONDS = 3

_PRELUDE = f"""
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local me = ARGV[1]
local function alive(heartbeat) return heartbeat and now - heartbeat < {ALIVE_SECONDS} end
"""

# KEYS: the gateways, the drained replicas, then one hash per counter, of totals by gateway.
# ARGV: this gateway; [lifetime, total] per counter; [counter, amount, limit] per lease;
# and 1 if the gateway is leaving.
# Returns: whether this gateway was known; the live gateways; the drained replicas; and for each
# lease, -1 if it fits, or else what the other gateways hold.
SYNC = (
    _PRELUDE
    + """
local known = redis.call('HSET', KEYS[1], me, tostring(ARGV[4] == '1' and -now or now)) == 0
redis.call('EXPIRE', KEYS[1], 3600)
local seen, live, gateways = {}, {}, redis.call('HGETALL', KEYS[1])
for i = 1, #gateways, 2 do
  local name, heartbeat = gateways[i], tonumber(gateways[i + 1])
  seen[name] = heartbeat
  if alive(heartbeat) then live[#live + 1] = name end
  if now - math.abs(heartbeat) > 3600 then redis.call('HDEL', KEYS[1], name) end
end

local counters, verdicts = cjson.decode(ARGV[2]), {}
for i, counter in ipairs(counters) do
  if counter[2] == 0 then redis.call('HDEL', KEYS[i + 2], me)
  else redis.call('HSET', KEYS[i + 2], me, counter[2]) end
end
for i, lease in ipairs(cjson.decode(ARGV[3])) do
  local key, lifetime, mine, others = KEYS[lease[1] + 3], counters[lease[1] + 1][1], 0, 0
  local totals = redis.call('HGETALL', key)
  for j = 1, #totals, 2 do
    local name, heartbeat = totals[j], seen[totals[j]]
    if name == me then mine = tonumber(totals[j + 1])
    elseif alive(heartbeat) or (heartbeat and now - math.abs(heartbeat) < lifetime) then
      others = others + totals[j + 1]  -- a quota stays spent after its gateway has gone
    elseif not heartbeat then redis.call('HDEL', key, name) end
  end
  verdicts[i] = others
  if mine + others + lease[2] <= lease[3] then
    redis.call('HINCRBY', key, me, lease[2])
    verdicts[i] = -1
  end
end
for i, counter in ipairs(counters) do redis.call('EXPIRE', KEYS[i + 2], counter[1] + 60) end
return {known and 1 or 0, live, redis.call('SMEMBERS', KEYS[2]), verdicts}
"""
)

# KEYS: the gateways, a call. ARGV: this gateway.
# Returns: 1 if the call has a result; else its owner, who is this gateway unless a live one has it.
CLAIM = (
    _PRELUDE
    + """
if redis.call('HEXISTS', KEYS[2], 'result') == 1 then return 1 end
local owner = redis.call('HGET', KEYS[2], 'owner')
if owner and alive(tonumber(redis.call('HGET', KEYS[1], owner))) then return owner end
redis.call('HSET', KEYS[2], 'owner', me)
redis.call('EXPIRE', KEYS[2], 86400)
return me
"""
)

# KEYS: a call. ARGV: this gateway, its result, milliseconds to keep it.
KEEP = """
if redis.call('HSETNX', KEYS[1], 'result', ARGV[2]) == 1 then
  redis.call('HSET', KEYS[1], 'owner', ARGV[1])
  redis.call('PEXPIRE', KEYS[1], ARGV[3])
end
"""

# KEYS: a call. ARGV: this gateway.
RELEASE = """
if redis.call('HGET', KEYS[1], 'owner') == ARGV[1] then redis.call('DEL', KEYS[1]) end
"""
