-- In RESP3 a null ends a list in Lua. The same reply in RESP2 shows where the nulls were.
local function fill_nulls(reply, plain)
  if type(reply) ~= 'table' or type(plain) ~= 'table' or reply.map or reply.set then return end
  for i, element in ipairs(plain) do
    if element == false then reply[i] = false else fill_nulls(reply[i], element) end
  end
end

-- Lua loses the order of a map or a set too. It comes back as a list, with its type beside it.
local function in_order(reply, plain)
  if type(reply) ~= 'table' or type(plain) ~= 'table' then return {reply} end
  if reply.set then return {plain, '~'} elseif not reply.map then return {reply} end
  local list, is_paired = {}, type(plain[1]) == 'table'
  for i = 1, #plain, is_paired and 1 or 2 do
    local key = is_paired and plain[i][1] or plain[i]
    list[#list + 1], list[#list + 2] = key, reply.map[key] or false
  end
  return {list, '%'}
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
      reply = in_order(typed, reply and reply[1])
    end
    if type(reply[1]) == 'number' and math.abs(reply[1]) >= 2 ^ 53 then
      reply[1] = digits(redis, list, at + 1) or reply[1]
    end
    replies[#replies + 1], at = reply, last + 1
  end
  return replies
end
