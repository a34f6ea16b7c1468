#!lua flags=no-writes
-- The rough size of a key in bytes, in a time that does not grow with it. Nil if nothing can tell.
-- Without MEMORY, the number of its elements follows.
local function estimate(key)
  local usage = redis.pcall('MEMORY', 'USAGE', key)
  if type(usage) == 'number' then return usage end
  local function bytes(value)
    if type(value) == 'string' then return #value + 1 end
    local sum = 0
    for _, part in ipairs(value) do sum = sum + bytes(part) end
    return sum
  end
  local count, sample = unpack(({
    string = {'STRLEN'},
    list = {'LLEN', {'LRANGE', key, 0, 7}},
    set = {'SCARD', {'SRANDMEMBER', key, 8}},
    zset = {'ZCARD', {'ZRANDMEMBER', key, 8}},
    hash = {'HLEN', {'HRANDFIELD', key, 8, 'WITHVALUES'}},
    stream = {'XLEN', {'XRANGE', key, '-', '+', 'COUNT', 8}},
  })[redis.call('TYPE', key).ok] or {})
  count = count and redis.pcall(count, key)
  if type(count) ~= 'number' then return nil end
  if not sample or count == 0 then return count end
  return count * math.max(1, bytes(redis.pcall(unpack(sample))) / math.min(count, 8)), count
end
