-- For wrk: make exactly so many calls, wait for every reply, and print their statuses as JSON.
-- Arguments: a label, the number of calls, a file with the body, the idempotency key or "", and
-- the API keys to take turns with. An @ in the body or the key becomes the call's own name.

local label, wanted, opening, rest, idempotency, keys
local allowed, made, answered, statuses = 0, 0, 0, {}

function init(args)
  label, wanted, idempotency, keys = args[1], tonumber(args[2]), args[4], { unpack(args, 5) }
  opening, rest = io.open(args[3]):read("*a"):match("^([^@]*)@?(.*)$")
end

function delay()
  allowed = allowed + 1
  return allowed <= wanted and 0 or 1e9
end

function request()
  made = made + 1
  local name = label .. "-" .. made
  local headers = {
    ["Content-Type"] = "application/json",
    ["Authorization"] = "Bearer " .. keys[made % #keys + 1],
    ["Idempotency-Key"] = idempotency ~= "" and idempotency:gsub("@", name) or nil,
    ["X-Stainless-Retry-Count"] = "0",
    ["X-Stainless-Read-Timeout"] = "600",
  }
  return wrk.format("POST", nil, headers, rest == "" and opening or opening .. name .. rest)
end

function response(status)
  answered, statuses[status] = answered + 1, (statuses[status] or 0) + 1
  if answered == wanted then
    local counts = {}
    for code, count in pairs(statuses) do
      counts[#counts + 1] = ('"%d": %d'):format(code, count)
    end
    print("{" .. table.concat(counts, ", ") .. "}")
    os.exit(0)
  end
end
