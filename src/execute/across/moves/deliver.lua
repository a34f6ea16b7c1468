#!lua flags=allow-oom
-- KEYS: ticket, copy, destination. ARGV: token, refusal, expiry, payload, the command.
local token, reply = unpack(redis.call('HMGET', KEYS[1], 'token', 'reply'))
if reply then return {(cmsgpack.unpack(reply))} end
if token ~= ARGV[1] then return {} end
-- A user that could not record the delivery fails here, before it.
reply = {err = ARGV[2]}
redis.call('UNLINK', KEYS[2])
redis.call('PERSIST', KEYS[1])
redis.call('HSET', KEYS[1], 'reply', cmsgpack.pack(reply))
if ARGV[4] == '' then return {reply} end
local failure = redis.pcall('RESTORE', KEYS[2], ARGV[3], ARGV[4], 'ABSTTL').err
reply = failure and {err = ARGV[2] .. ': ' .. failure}
  or redis.pcall(ARGV[5], KEYS[2], KEYS[3], unpack(ARGV, 6))
redis.call('HSET', KEYS[1], 'reply', cmsgpack.pack(reply))
redis.call('UNLINK', KEYS[2])
return {reply}
