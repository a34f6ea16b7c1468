-- Calls the commands in `list` from place `at` on, each of which follows its number of arguments.
-- Each reply gets a table of its own, as a nil would end the list.
local function call_all(redis, list, at)
  local replies = {}
  while list[at] do
    local last = at + list[at]
    local reply = redis.pcall(unpack(list, at + 1, last))
    if type(reply) == 'number' and (reply >= 2 ^ 53 or reply <= -2 ^ 53) then
      -- Lua has rounded a counter, so its digits are fetched. The proxy makes them a number again.
      local name = list[at + 1]:lower()
      if name == 'hincrby' then
        reply = redis.pcall('HGET', list[at + 2], list[at + 3])
      elseif name:find('^%a%acr') then
        reply = redis.pcall('GET', list[at + 2])
      end
    end
    replies[#replies + 1], at = {reply}, last + 1
  end
  return replies
end
