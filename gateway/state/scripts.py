"""The Lua that Redis runs. It only adds and compares: every limit is worked out by the policies.

Each script is atomic, and safe to run twice. A gateway states what it holds as totals rather than
as changes, so nothing drifts, and what a dead gateway held stops counting with its heartbeat.
"""

import hashlib

from gateway.state.link import Command

PREFIX = "tidegate:v1:"
GATEWAYS = PREFIX + "gateways"
DRAINED = PREFIX + "drained"
RESPONSES = PREFIX + "responses"
EPOCH = "#"  # starts the one member of DRAINED that is no replica: it changes if the set is lost
ALIVE_SECONDS = 3  # twelve heartbeats
LEASE_SECONDS = 60  # for which Redis keeps a total or a claim that nobody renews

_PRELUDE = f"""
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local me = ARGV[1]
local lease = {LEASE_SECONDS}
local epoch = '{EPOCH}'
local function alive(heartbeat) return heartbeat and now - heartbeat < {ALIVE_SECONDS} end
"""

# KEYS: the gateways, the drained replicas, then one hash per counter, of totals by gateway.
# ARGV: this gateway; [lifetime, total] per counter; requests, each a list of [counter, amount,
# limit] to be granted together or not at all; and 1 if the gateway is leaving.
# Returns: whether this gateway was known; the live gateways; the drained replicas; and for each
# request, nothing if it is granted, or else the part that does not fit and what the others hold.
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
local function held(counter)
  local key, lifetime, mine, others = KEYS[counter + 3], counters[counter + 1][1], 0, 0
  local totals = redis.call('HGETALL', key)
  for i = 1, #totals, 2 do
    local name, heartbeat = totals[i], seen[totals[i]]
    if name == me then mine = tonumber(totals[i + 1])
    elseif alive(heartbeat) or (heartbeat and now - math.abs(heartbeat) < lifetime) then
      others = others + totals[i + 1]  -- a quota stays spent after its gateway has gone
    elseif not heartbeat then redis.call('HDEL', key, name) end
  end
  return mine, others
end
local function grant(request)
  for i, part in ipairs(request) do
    local mine, others = held(part[1])
    if mine + others + part[2] > part[3] then return {i - 1, others} end
  end
  for _, part in ipairs(request) do redis.call('HINCRBY', KEYS[part[1] + 3], me, part[2]) end
  return {}
end
for i, request in ipairs(cjson.decode(ARGV[3])) do verdicts[i] = grant(request) end
for i, counter in ipairs(counters) do redis.call('EXPIRE', KEYS[i + 2], counter[1] + lease) end

local drained, marked = redis.call('SMEMBERS', KEYS[2]), false
for _, name in ipairs(drained) do marked = marked or name:sub(1, 1) == epoch end
if #drained > 0 and not marked then
  drained[#drained + 1] = epoch .. time[1] .. '.' .. time[2]
  redis.call('SADD', KEYS[2], drained[#drained])
end
return {known and 1 or 0, live, drained, verdicts}
"""
)

# KEYS: the gateways, a call. ARGV: this gateway; one that is known not to have the call.
# Returns: the live gateway that has the call; else the size of its result; else this gateway,
# whose key it now is.
CLAIM = (
    _PRELUDE
    + """
local owner = redis.call('HGET', KEYS[2], 'owner')
if owner and owner ~= me and owner ~= ARGV[2]
  and alive(tonumber(redis.call('HGET', KEYS[1], owner))) then return owner end
local size = redis.call('HSTRLEN', KEYS[2], 'result')
if size > 0 then return size end
redis.call('HSET', KEYS[2], 'owner', me)
redis.call('EXPIRE', KEYS[2], lease)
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

# KEYS: a response, and the list of all, oldest first. ARGV: its binding, seconds to keep it, and
# how many are kept.
BIND = """
if not redis.call('GETSET', KEYS[1], ARGV[1]) then redis.call('RPUSH', KEYS[2], KEYS[1]) end
for _, key in ipairs(KEYS) do redis.call('EXPIRE', key, ARGV[2]) end
if redis.call('LLEN', KEYS[2]) > tonumber(ARGV[3]) then
  redis.call('DEL', redis.call('LPOP', KEYS[2]))
end
"""

ALL = (SYNC, CLAIM, KEEP, RELEASE, BIND)
_SHA = {script: hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest() for script in ALL}


def run(script: str, keys: list[str], *arguments: str | bytes | int) -> Command:
    return ("EVALSHA", _SHA[script], len(keys), *keys, *arguments)
