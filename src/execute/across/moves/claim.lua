-- KEYS: ticket. ARGV: a new token, lifetime. Returns the token, and the reply if there is one.
redis.call('HSETNX', KEYS[1], 'token', ARGV[1])
local token, reply = unpack(redis.call('HMGET', KEYS[1], 'token', 'reply'))
if reply then return {token, (cmsgpack.unpack(reply))} end
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return {token}
