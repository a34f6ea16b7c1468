#!lua flags=allow-oom
-- KEYS: permit, source, staging key. ARGV: the command without its keys.
if redis.call('DEL', KEYS[1]) == 0 then return {} end
local reply = redis.pcall(ARGV[1], KEYS[2], KEYS[3], unpack(ARGV, 2))
return {reply, redis.call('DUMP', KEYS[3]), redis.call('PEXPIRETIME', KEYS[3])}
