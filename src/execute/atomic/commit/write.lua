-- What `guard.lua` does for a free lock and a reply without the types of RESP3, in less time.
-- KEYS: the record, an absent key. ARGV: the command.
if redis.call('HEXISTS', KEYS[1], 'holder') == 1 then return {ok = 'slotmux: locked'} end
local reply = redis.pcall(unpack(ARGV))
if type(reply) == 'number' and (reply >= 2 ^ 53 or reply <= -2 ^ 53) then
  REPLIES
  return digits(redis, ARGV, 1) or reply
end
return reply
