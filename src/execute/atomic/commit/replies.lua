-- Whether a write's reply has types that only RESP3 has. Those of the others may have nulls.
local function is_typed(name)
  name = name:lower()
  return name:find('^b?z') or name:find('^geo') or name:find('%.') or name == 'spop' or name == 'xreadgroup' or name == 'increx'
end

-- Lua has rounded a counter, so its digits are fetched. The proxy makes them a number again.
local function digits(redis, list, at)
  local name = list[at]:lower()
  if name == 'hincrby' then return redis.pcall('HGET', list[at + 1], list[at + 2]) end
  return name:find('^%a%acr') and redis.pcall('GET', list[at + 1])
end
