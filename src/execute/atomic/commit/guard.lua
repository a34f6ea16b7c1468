-- Calls one command if the lock is as expected.
-- KEYS: the record, an absent key. ARGV: the token or nothing, a mode, the command.
-- The mode is the protocol, with `!` for a committed command.
if (redis.call('HGET', KEYS[1], 'holder') or '') ~= ARGV[1] then return 0 end
if ARGV[2] ~= '2' then
  -- A full node refuses only the first write of a script.
  if #ARGV[2] > 1 then redis.call('HDEL', KEYS[1], '') end
  redis.setresp(ARGV[2]:sub(1, 1) + 0)
end
local reply = redis.pcall(unpack(ARGV, 3))
if type(reply) == 'number' and (reply >= 2 ^ 53 or reply <= -2 ^ 53) then
  local name = ARGV[3]:lower()
  if name == 'hincrby' then return {redis.pcall('HGET', ARGV[4], ARGV[5])} end
  if name:find('^%a%acr') then return {redis.pcall('GET', ARGV[4])} end
end
return {reply}
