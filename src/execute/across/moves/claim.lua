-- KEYS: ticket, and maybe a missing key. ARGV: the claimant's field, a new token, lifetime.
-- Returns the field's token, and the reply if there is one. A rescuer voids the mover's token.
redis.call('HSETNX', KEYS[1], ARGV[1], ARGV[2])
local token, reply = unpack(redis.call('HMGET', KEYS[1], ARGV[1], 'reply'))
if reply then return {token, (cmsgpack.unpack(reply))} end
if ARGV[1] ~= 'token' then redis.call('HDEL', KEYS[1], 'token') end
redis.call('PEXPIRE', KEYS[1], ARGV[3])
return {token}
