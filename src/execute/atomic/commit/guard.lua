-- Calls one write if the lock is as expected.
-- KEYS: the record, an absent key. ARGV: the token or nothing, a mode, the command.
-- The mode is the protocol, with `!` for a committed command.
if (redis.call('HGET', KEYS[1], 'holder') or '') ~= ARGV[1] then return {ok = 'slotmux: locked'} end
if ARGV[2] ~= '2' then
  -- A full node refuses only the first write of a script.
  if #ARGV[2] > 1 then redis.call('HDEL', KEYS[1], '') end
  if ARGV[2] >= '3' and is_typed(ARGV[3]) then redis.setresp(3) end
end
local reply = redis.pcall(unpack(ARGV, 3))
if type(reply) == 'number' and math.abs(reply) >= 2 ^ 53 then return digits(redis, ARGV, 3) or reply end
return reply
