#!lua flags=allow-oom
-- KEYS: permit, source, staging key, origin. ARGV: the largest dump, the command without its keys.
-- The size of a value that is too large is returned in its place.
if redis.call('PERSIST', KEYS[1]) == 0 then return {} end
if ARGV[2] == 'LMOVE' and redis.acl_check_cmd('LINDEX', KEYS[2], '0') then
  local element = redis.pcall('LINDEX', KEYS[2], ARGV[3] == 'LEFT' and 0 or -1)
  if type(element) == 'string' and #element > tonumber(ARGV[1]) then return {#element} end
end
local expiry = redis.call('PEXPIRETIME', KEYS[2])
local reply = redis.pcall(ARGV[2], KEYS[2], KEYS[3], unpack(ARGV, 3))
if redis.call('PEXPIRETIME', KEYS[3]) == -2 then return {reply} end
local remains = redis.call('PEXPIRETIME', KEYS[2]) ~= -2
redis.call('HSET', KEYS[4], 'expiry', expiry, 'remains', remains and 1 or 0)
local dump = redis.call('DUMP', KEYS[3])
if #dump > tonumber(ARGV[1]) then
  if not remains or ARGV[2] ~= 'LMOVE' then return {reply, #dump} end
  -- Undone at once, so that no other client takes the next element first.
  redis.call('LMOVE', KEYS[3], KEYS[2], ARGV[3], ARGV[3])
  redis.call('DEL', KEYS[4])
  return {#dump}
end
return {reply, dump, redis.call('PEXPIRETIME', KEYS[3])}
