#!lua flags=allow-oom
-- KEYS: permit, staging key, origin, source, key for a stranded value.
-- ARGV: its lifetime, the manner, the command. Returns what became of the value.
local permit, staged, origin, source, stranded = unpack(KEYS)
local manner = ARGV[2]
local function exists(key) return redis.call('EXISTS', key) == 1 end
local expiry, remains = unpack(redis.call('HMGET', origin, 'expiry', 'remains'))
local was_missing = not exists(source)
local was_deleted = was_missing and remains == '1'
if manner == 'withdraw' and (was_deleted or not exists(permit)) then return 'staged' end

local fate = 'back'
if not exists(staged) then
  -- Only a key that had an expiry can have gone by right.
  fate = exists(stranded) and 'stranded before' or expiry == '-1' and 'lost' or fate
elseif manner == 'strand' or manner == 'late' and was_deleted then
  fate = 'stranded'
else
  local reply = redis.pcall(ARGV[3], staged, source, unpack(ARGV, 4))
  if exists(staged) then
    if reply ~= 0 and not reply.err:find('^WRONGTYPE') then return reply end
    fate = 'stranded'
  elseif was_missing and expiry and expiry ~= '-1' then
    redis.call('PEXPIREAT', source, expiry)
  end
end
if fate == 'stranded' then
  redis.call('RENAME', staged, stranded)
  redis.call('EXPIRE', stranded, ARGV[1], 'LT')
end
redis.call('DEL', permit, origin)
return fate
