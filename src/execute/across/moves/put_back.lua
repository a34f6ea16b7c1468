#!lua flags=allow-oom
-- KEYS: staging key, source, key for a stranded value. ARGV: its lifetime, the command.
if redis.call('EXISTS', KEYS[1]) == 0 then return false end
local reply = redis.pcall(ARGV[2], KEYS[1], KEYS[2], unpack(ARGV, 3))
if redis.call('EXISTS', KEYS[1]) == 0 then return false end
if reply ~= 0 and not reply.err:find('^WRONGTYPE') then return reply end
redis.call('RENAME', KEYS[1], KEYS[3])
return redis.call('EXPIRE', KEYS[3], ARGV[1], 'LT')
