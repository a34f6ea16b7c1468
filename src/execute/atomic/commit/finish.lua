-- If the lock has the token: unlocks, records an intent and calls the commands.
-- KEYS: the record, an absent key. ARGV: token, protocol, claim or nothing, intent, the commands.
if redis.call('HGET', KEYS[1], 'holder') ~= ARGV[1] then return 0 end
-- A full node refuses only the first write of a script, and never this one.
redis.call('HDEL', KEYS[1], 'holder', 'since')
if ARGV[3] ~= '' then redis.call('HSET', KEYS[1], ARGV[3], ARGV[4]) end
return call_all(redis, ARGV, 5, ARGV[2])
