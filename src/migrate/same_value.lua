-- Whether KEYS[1] holds the value that ARGV[1] is a dump of.
-- Equal values can have different dumps, as the format depends on the server's version and the
-- order of a hash table on its process. So the dump is restored as KEYS[2], and compared there.
local key, scratch, dump = KEYS[1], KEYS[2], ARGV[1]

local function same_fields()
  local fields = redis.call('HGETALL', scratch)
  for i = 1, #fields, 2 do
    if redis.call('HGET', key, fields[i]) ~= fields[i + 1] then return false end
  end
  return redis.call('HLEN', key) * 2 == #fields
end

local function same_members()
  local size = redis.call('SCARD', key)
  return redis.call('SCARD', scratch) == size and redis.call('SINTERCARD', 2, key, scratch) == size
end

local existing = redis.call('DUMP', key)
if not existing then return 0 end
if existing == dump then return 1 end

redis.call('RESTORE', scratch, 60000, dump, 'REPLACE')
local same = existing == redis.call('DUMP', scratch)
local kind = redis.call('TYPE', key).ok
if not same and kind == redis.call('TYPE', scratch).ok then
  same = kind == 'hash' and same_fields() or kind == 'set' and same_members()
end
redis.call('UNLINK', scratch)
return same and 1 or 0
