#!lua flags=allow-oom
-- KEYS: ticket, copy, destination.
-- ARGV: the token's field, token, refusal, the error that stands for a zero, expiry, payload, the
-- status that stands for a one, and the command. Without a payload the refusal is the reply.
local token, reply = unpack(redis.call('HMGET', KEYS[1], ARGV[1], 'reply'))
if reply then return {(cmsgpack.unpack(reply))} end
if token ~= ARGV[2] then return {} end
-- A user that could not record the delivery fails here, before it.
reply = {err = ARGV[3]}
redis.call('UNLINK', KEYS[2])
redis.call('PERSIST', KEYS[1])
redis.call('HSET', KEYS[1], 'reply', cmsgpack.pack(reply))
if ARGV[6] == '' then return {reply} end
local failure = redis.pcall('RESTORE', KEYS[2], ARGV[5], ARGV[6], 'ABSTTL').err
reply = failure and {err = ARGV[3] .. ': ' .. failure}
  or redis.pcall(ARGV[8], KEYS[2], KEYS[3], unpack(ARGV, 9))
if reply == 1 and ARGV[7] ~= '' then reply = {ok = ARGV[7]} end
if reply == 0 and ARGV[4] ~= '' then reply = {err = ARGV[4]} end
redis.call('HSET', KEYS[1], 'reply', cmsgpack.pack(reply))
redis.call('UNLINK', KEYS[2])
return {reply}
