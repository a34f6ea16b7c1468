-- Calls reads if the lock is as expected, on a node that refuses MULTI.
-- KEYS: the record, an absent key. ARGV: the token or nothing, the protocol, the commands.
if (redis.call('HGET', KEYS[1], 'holder') or '') ~= ARGV[1] then return 0 end
return call_all(redis, ARGV, 3, ARGV[2])
