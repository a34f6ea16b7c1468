-- In RESP3 a null ends a list in Lua. The same reply in RESP2 shows where the nulls were.
local function fill_nulls(reply, plain)
  if type(reply) ~= 'table' or type(plain) ~= 'table' or reply.map or reply.set then return end
  for i, element in ipairs(plain) do
    if element == false then reply[i] = false else fill_nulls(reply[i], element) end
  end
end

-- Calls the commands in `list` from place `at` on. Each follows its number of arguments, which is
-- negative for a read. Each reply gets a table of its own, as a nil would end the list.
local function call_all(redis, list, at, protocol)
  local replies = {}
  while list[at] do
    local last, is_read = at + math.abs(list[at]), list[at] + 0 < 0
    local reply = (is_read or protocol ~= '3' or not is_typed(list[at + 1])) and {redis.pcall(unpack(list, at + 1, last))}
    if protocol == '3' and (is_read or not reply) then
      redis.setresp(3)
      local typed = redis.pcall(unpack(list, at + 1, last))
      redis.setresp(2)
      fill_nulls(typed, reply and reply[1])
      reply = {typed}
    end
    if type(reply[1]) == 'number' and math.abs(reply[1]) >= 2 ^ 53 then
      reply[1] = digits(redis, list, at + 1) or reply[1]
    end
    replies[#replies + 1], at = reply, last + 1
  end
  return replies
end
