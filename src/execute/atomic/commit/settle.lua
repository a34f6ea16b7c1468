-- Says what has become of a transaction, and stops it if it is old and has not committed.
-- KEYS: the record of its primary slot, an absent key. ARGV: claim, term, and from its owner the token.
local holder, since, intent = unpack(redis.call('HMGET', record, 'holder', 'since', ARGV[1]))
if intent then return {intent} end
if not holder or holder:sub(1, #ARGV[1] + 1) ~= ARGV[1] .. ' ' then return 0 end
if ARGV[3] and holder ~= ARGV[3] then return 0 end
if not ARGV[3] and not is_old(since, ARGV[2]) then return 1 end
redis.call('HDEL', record, 'holder', 'since')
return 2
