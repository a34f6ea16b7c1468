#!lua flags=allow-oom
-- KEYS: permit, source, staging key, origin. ARGV: the largest dump, the command without its keys.
if redis.call('PERSIST', KEYS[1]) == 0 then return {} end
local expiry = redis.call('PEXPIRETIME', KEYS[2])
local reply = redis.pcall(ARGV[2], KEYS[2], KEYS[3], unpack(ARGV, 3))
if redis.call('PEXPIRETIME', KEYS[3]) == -2 then return {reply} end
local remains = redis.call('PEXPIRETIME', KEYS[2]) ~= -2
redis.call('HSET', KEYS[4], 'expiry', expiry, 'remains', remains and 1 or 0)
local dump = redis.call('DUMP', KEYS[3])
-- Undone at once, so that no other client takes the next element first.
if #dump > tonumber(ARGV[1]) and remains and ARGV[2] == 'LMOVE' then
  redis.call('LMOVE', KEYS[3], KEYS[2], ARGV[3], ARGV[3])
  redis.call('DEL', KEYS[4])
  return {#dump}
end
return {reply, dump, redis.call('PEXPIRETIME', KEYS[3])}
