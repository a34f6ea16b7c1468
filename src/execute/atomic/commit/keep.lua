-- Sets a field of the record if the lock has the token, and keeps the lock.
-- KEYS: the record, an absent key. ARGV: token, field, value.
local holder = redis.call('HGET', record, 'holder')
if holder == ARGV[1] then set(ARGV[2], ARGV[3]) end
return (holder == ARGV[1] or holder == ARGV[3]) and 1 or 0
