-- Runs `body`, which stands before this text, against copies of its keys. It answers with what the
-- body did, and leaves nothing behind. A key without a copy counts as missing, so that one run
-- finds as many of the keys that it needs as it can.
--
-- run.rs fills in LAYOUTS, and describes the arguments and the reply.
local real, type, unpack, select = redis, type, unpack, select
local find, match, sub, format = string.find, string.match, string.sub, string.format
-- The server reads an option up to a zero byte.
local function lower(word) return match(word:lower(), '^%Z*') end
local at = 0
local function take() at = at + 1 return ARGV[at] end
local function take_list()
  local list = {}
  for i = 1, take() + 0 do list[i] = take() end
  return list
end

local prefix, record, token = KEYS[1], take(), take()
local db, databases, lines, seed, options = take(), take() + 0, take() + 0, take() + 0, take()
math.randomseed(seed)
local is_read_only, wants_dumps, uses_counts = find(options, 'r'), find(options, 'd'), find(options, 'c')
local own_keys, own_args, copies, answers = take_list(), take_list(), {}, {}
for _ = 1, take() + 0 do
  local id = take()
  copies[id] = {payload = take(), expiry = take(), is_changed = take() == '1'}
end
for _ = 1, take() + 0 do
  local question = take()
  answers[question] = take_list()
end

local keys, touched, questions, messages, first_write = {}, {}, {}, {}, nil
local problem, is_guessing, guesses, has_written = nil, false, 0, false

local function stop(why)
  problem = problem or why
  error({err = 'ERR slotmux: ' .. problem})
end

-- Until then the script can be killed. A full node refuses only the first write of a script.
local function begin_writing()
  if has_written then return end
  real.set_repl(real.REPL_NONE)
  real.call('DEL', prefix)
  has_written = true
end

local function touch(name, in_db)
  local id = (in_db or db) .. ':' .. name
  local key, copy = keys[id], copies[id]
  if key then return key end
  if find(name, '__slotmux:', 1, true) then stop("key names that contain '__slotmux:' are reserved") end
  key = {id = id, copy = prefix .. id}
  keys[id], touched[#touched + 1] = key, key
  is_guessing = is_guessing or not copy
  -- Whoever may run scripts can write under these names, and so could plant a value for others.
  if (tonumber(real.pcall('PEXPIRETIME', key.copy)) or -2) > -2 then
    begin_writing()
    real.call('DEL', key.copy)
  end
  if copy and copy.payload ~= '' then
    begin_writing()
    local reply = real.pcall('RESTORE', key.copy, copy.expiry, copy.payload, 'ABSTTL')
    if reply.err then
      stop('one node could not load a value that another had dumped, as happens while their versions differ: ' .. reply.err)
    end
    -- The types of hashes whose fields can expire.
    key.expires = copy.expiry ~= '0' or copy.payload:byte() >= 22 and copy.payload:byte() <= 25
  end
  return key
end

-- Its commands are repeated on the real key, or else its value is written back whole. A key that
-- can expire in between would make them do something else.
local function note(key, command)
  local name = command and lower(command[1]) or ''
  key.log = key.log or {}
  key.log[#key.log + 1], key.is_whole = command, key.is_whole or key.expires or not command
  key.may_have_grown = key.may_have_grown or name ~= 'hdel' and name ~= 'srem' and name ~= 'zrem'
  key.expires = key.is_whole or find(name, '^hp?expire') or find(name, '^h[gs]etex$')
    or real.call('PEXPIRETIME', key.copy) > 0
end


local function original(name)
  return match(name, '^%d+:(.*)', 1) or name
end

local function own_name(copy)
  return original(sub(copy, #prefix + 1))
end

local function ask(kind, argument)
  local question = kind .. ' ' .. db .. ' ' .. argument
  if not answers[question] then
    answers[question], questions[#questions + 1], is_guessing = {}, question, true
  end
  return answers[question]
end

-- The keys that match, as the transaction has left them so far.
local function list_keys(pattern)
  local start, found = db .. ':', {}
  for id, copy in pairs(copies) do
    if copy.is_changed and sub(id, 1, #start) == start then touch(original(id)) end
  end
  for _, name in ipairs(ask('keys', pattern)) do
    local id = start .. name
    if not (keys[id] and (copies[id] or keys[id].log)) then found[#found + 1] = name end
  end
  if has_written then
    for _, copy in ipairs(real.call('KEYS', prefix .. start .. pattern)) do
      if keys[sub(copy, #prefix + 1)] then found[#found + 1] = own_name(copy) end
    end
  end
  return found
end

-- The first place in a sorted list whose row begins with at least this number.
local function first_from(order, cursor)
  local place, high = 1, #order + 1
  while place < high do
    local middle = math.floor((place + high) / 2)
    if order[middle][1] < cursor then place = middle + 1 else high = middle end
  end
  return place
end

-- A cursor is a place in the order of the keys' hashes, so it stays good while keys come and go.
local orders = {}
local function scan(args)
  local cursor, pattern, count, kind = tonumber(args[2]), '*', 10, nil
  if not cursor then return {err = 'ERR invalid cursor'} end
  for i = 3, #args, 2 do
    local option, value = lower(args[i]), args[i + 1]
    if value and option == 'match' then pattern = value
    elseif value and option == 'type' then kind = lower(value)
    elseif value and option == 'count' then
      if not match(value, '^%-?%d+$') then return {err = 'ERR value is not an integer or out of range'} end
      count = value + 0
    else count = 0 end
    if count < 1 then return {err = 'ERR syntax error'} end
  end
  local order = cursor > 0 and orders[db .. ' ' .. pattern]
  if not order then
    order = {}
    for i, name in ipairs(list_keys(pattern)) do order[i] = {tonumber(sub(real.sha1hex(name), 1, 12), 16) + 1, name} end
    table.sort(order, function(left, right) return left[1] < right[1] end)
    orders[db .. ' ' .. pattern] = order
  end
  local place, page = first_from(order, cursor), {}
  while order[place] and (count > 0 or order[place][1] == order[place - 1][1]) do
    local name = order[place][2]
    local key = kind and touch(name) or keys[db .. ':' .. name]
    local found = key and (kind or key.log) and real.call('TYPE', key.copy).ok
    if found ~= 'none' and (not kind or found == kind) then page[#page + 1] = name end
    place, count = place + 1, count - 1
  end
  return {order[place] and format('%.0f', order[place][1]) or '0', page}
end

-- What a member of a copy has now: its value or score, or false if it is gone.
local protocol = 2
local function present_value(name, key, row)
  if name == 'sscan' then return real.call('SISMEMBER', key.copy, row[2]) == 1 end
  real.setresp(2)
  local value = real.pcall(name == 'hscan' and 'HGET' or 'ZSCORE', key.copy, row[2])
  real.setresp(protocol)
  if type(value) == 'table' then error(value) end
  -- A scan may spell a score in another way.
  return name == 'zscan' and value and tonumber(value) == tonumber(row[3]) and row[3] or value
end

-- A cursor of one node's table means nothing in the next copy, nor in the real key. So a copy is
-- paged in the order of its members' hashes, with cursors that are multiples of 2^32. Such a cursor
-- makes a real scan start over, as any other does here, and a scan may repeat members.
local function scan_copy(key, mapped)
  local cursor, name, count = tonumber(mapped[3]), lower(mapped[1]), 10
  local first = cursor and real.pcall(mapped[1], key.copy, '0', unpack(mapped, 4))
  if not first or first.err or first[1] == '0' then return first or real.pcall(unpack(mapped)) end
  local options, width = {unpack(mapped, 4)}, name == 'sscan' and 1 or 2
  for i, option in ipairs(options) do
    if lower(option) == 'count' and i % 2 == 1 then count = tonumber(options[i + 1]) or count end
    if lower(option) == 'novalues' or lower(option) == 'noscores' then width = 1 end
  end
  cursor = cursor % 2 ^ 32 == 0 and cursor / 2 ^ 32 or 0
  local id = table.concat(mapped, ' ', 4)
  if key.order_id ~= id or cursor == 0 and key.may_have_grown then
    local order, at = {start = 1}, '0'
    repeat
      local page = real.call(mapped[1], key.copy, at, unpack(options))
      for i = 1, #page[2], width do
        order[#order + 1] = {tonumber(sub(real.sha1hex(page[2][i]), 1, 5), 16) + 1, page[2][i], page[2][i + 1]}
      end
      at = page[1]
    until at == '0'
    table.sort(order, function(left, right) return left[1] < right[1] end)
    key.order, key.order_id, key.may_have_grown = order, id, false
  end
  local order, page = key.order, {}
  local place = math.max(first_from(order, cursor), order.start)
  while order[place] and (count > 0 or order[place][1] == order[place - 1][1]) do
    local row = order[place]
    local value = not key.log and (row[3] or true) or present_value(name, key, row)
    if value then
      page[#page + 1], count = row[2], count - 1
      if width == 2 then page[#page + 1] = value end
    elseif place == order.start then
      -- A loop that deletes what it finds may start from cursor 0 each time.
      order.start = place + 1
    end
    place = place + 1
  end
  return {order[place] and format('%.0f', order[place][1] * 2 ^ 32) or '0', page}
end

-- Takes what the run before took, as the keys that were locked since may be named after that.
local choices = {}
local function pop_members(key, mapped, args)
  local question, count = 'spop ' .. key.id, mapped[3] or '1'
  local form = #mapped < 4 and match(count, '^[1-9]%d*$') and real.pcall('SPOP', key.copy, '0')
  if not form or form.err then return real.pcall(unpack(mapped)) end
  if not key.popped then
    key.popped, key.offered = {}, 0
    choices[#choices + 1], choices[#choices + 2] = question, key.popped
  end
  local earlier, taken = answers[question] or {}, {}
  while #taken < count + 0 do
    key.offered = key.offered + 1
    local member = earlier[key.offered] or real.call('SRANDMEMBER', key.copy)
    if not member then break end
    if real.call('SREM', key.copy, member) == 1 then
      taken[#taken + 1], key.popped[#key.popped + 1] = member, member
      note(key, {'SREM', args[2], member})
    end
  end
  if not mapped[3] then return taken[1] or real.pcall(unpack(mapped)) end
  if not form.set then return taken end
  for _, member in ipairs(taken) do form.set[member] = true end
  return form
end

local function database(text)
  if not match(text or '', '^%-?%d+$') then return nil, {err = 'ERR value is not an integer or out of range'} end
  if text + 0 < 0 or text + 0 >= databases then return nil, {err = 'ERR DB index is out of range'} end
  return format('%d', text + 0)
end

local function permit_write(name)
  if is_read_only then return {err = 'ERR Write commands are not allowed from read-only scripts.'} end
  begin_writing()
  first_write = first_write or name
end

-- A node of a cluster follows no pattern, so that is done here.
local function sort(args)
  local plain, gets, limit, by, store, is_alpha, is_reversed = {args[1], touch(args[2]).copy}, {}, {0, -1}
  local i = 3
  while args[i] do
    local option, value = lower(args[i]), args[i + 1]
    if option == 'get' and value then gets[#gets + 1], i = value, i + 1
    elseif option == 'store' and value and lower(args[1]) == 'sort' then store, i = value, i + 1
    elseif option == 'by' and value then
      by, i = value, i + 1
      if not find(by, '*', 1, true) then plain[#plain + 1], plain[#plain + 2] = 'BY', 'nosort' end
    elseif option == 'limit' and args[i + 2] then
      limit = {tonumber(value), tonumber(args[i + 2])}
      for last = i, i + 2 do plain[#plain + 1] = args[last] end
      i = i + 2
    else
      is_alpha, is_reversed = is_alpha or option == 'alpha', option == 'desc' or option ~= 'asc' and is_reversed
      plain[#plain + 1] = args[i]
    end
    i = i + 1
  end
  local function look_up(pattern, element)
    if pattern == '#' then return element end
    local before, after = match(pattern, '^([^*]*)%*(.*)')
    if not before then return false end
    local rest, field = match(after, '^(.-)%->(.+)')
    local copy = touch(before .. element .. (rest or after)).copy
    if real.call('TYPE', copy).ok ~= (field and 'hash' or 'string') then return false end
    return (field and real.call('HGET', copy, field) or not field and real.call('GET', copy)) or false
  end
  local is_weighed = by and find(by, '*', 1, true)
  if is_weighed then plain[#plain + 1] = 'ALPHA' end
  local elements = real.pcall(unpack(plain))
  if elements.err then return elements end
  if is_weighed then
    local rows = {}
    for place, element in ipairs(real.call(args[1], plain[2], 'BY', 'nosort')) do
      local weight = look_up(by, element)
      if not is_alpha then weight = (not weight or weight == '') and 0 or tonumber(weight) end
      if weight == nil or weight ~= weight then return {err = "ERR One or more scores can't be converted into double"} end
      rows[place] = {weight, is_alpha and place or element}
    end
    table.sort(rows, function(left, right)
      if is_reversed then left, right = right, left end
      if left[1] == right[1] then return left[2] < right[2] end
      return not left[1] or right[1] and left[1] < right[1]
    end)
    local all, first = is_alpha and real.call(args[1], plain[2], 'BY', 'nosort'), math.max(limit[1], 0)
    elements = {}
    for place = first + 1, limit[2] < 0 and #rows or math.min(first + limit[2], #rows) do
      elements[#elements + 1] = all and all[rows[place][2]] or rows[place][2]
    end
  end
  local result = #gets > 0 and {} or elements
  for _, element in ipairs(#gets > 0 and elements or {}) do
    for _, pattern in ipairs(gets) do result[#result + 1] = look_up(pattern, element) end
  end
  if not store then return result end
  local key = touch(store)
  real.call('DEL', key.copy)
  for _, value in ipairs(result) do real.call('RPUSH', key.copy, value or '') end
  note(key)
  return #result
end

local function layout_of(c)
  LAYOUTS
  return {}
end

-- Calls `visit` with the place of each key, and whether the command may change that key.
local function each_key(layout, args, visit)
  local count = #args - 1
  local function word(i) return lower(args[i + 1] or '') end
  local function range(first, last, step, is_written)
    for i = first, last <= count and last or 0, step do visit(i + 1, is_written) end
  end
  for _, spec in ipairs(layout) do
    local first, last, step = spec.at, spec.last, spec.step or 1
    if spec.word then
      local way = first < 0 and -1 or 1
      first = first % (count + 1)
      while first > 0 and first <= count and word(first) ~= spec.word do first = first + way end
      first = first > 0 and first + 1 or count + 1
    end
    if spec.count then
      last = ((tonumber(args[first + spec.count + 1]) or 0) - 1) * step
      first = first + spec.first
    elseif last < 0 then
      last = last + math.floor((count + 1 - first) / (spec.share or 1))
    end
    range(first, first + last, step, spec.written)
  end
  local i = layout.kind == 'streams' and 1 or layout.kind == 'radius' and 5 or count
  while i < count do
    local option = word(i)
    if layout.kind == 'radius' then
      if option == 'store' or option == 'storedist' then i = i + 1 range(i, i, 1, true) end
      i = i + 1
    elseif option == 'streams' then
      return (count - i) % 2 == 0 and range(i + 1, (count + i) / 2, 1, layout.writes)
    else
      i = i + (option == 'group' and 3 or option == 'noack' and 1 or 2)
    end
  end
end

-- These do not do the same each time.
local UNREPEATABLE = {spop = true, xclaim = true, xautoclaim = true, restore = true}

local function note_writes(name, layout, args, written, count, reply)
  local key = written[1].key
  if layout.stride then
    for _, it in ipairs(written) do note(it.key, {args[1], unpack(args, it.at, it.at + layout.stride - 1)}) end
  elseif name == 'lmove' or name == 'rpoplpush' then
    if not reply then return end
    note(key, {lower(args[4] or 'right') == 'left' and 'LPOP' or 'RPOP', args[2]})
    note(written[2].key, {lower(args[5] or 'left') == 'left' and 'LPUSH' or 'RPUSH', args[3], reply})
  elseif name == 'xadd' then
    local i = 3
    while args[i] and not match(args[i], '^[%d*]') and not match(lower(args[i]), '^idmp') do
      local option = lower(args[i])
      local takes_value = option == 'maxlen' or option == 'minid' or option == 'limit'
      i = i + (not takes_value and 1 or (args[i + 1] == '~' or args[i + 1] == '=') and 3 or 2)
    end
    local has_id = match(args[i] or '', '^[%d*]')
    args[i] = reply
    if reply then note(key, has_id and args) end
  elseif count == 1 and not layout.whole and not UNREPEATABLE[name] then
    note(key, args)
  else
    for _, it in ipairs(written) do note(it.key) end
  end
end

-- For a command that no node gets to see.
local function is_denied(...)
  return select(2, pcall(real.acl_check_cmd, ...)) == false
end

local function call_keyless(kind, args)
  if kind and kind ~= 'publish' and is_denied(unpack(args)) then
    return real.pcall(unpack(args))
  elseif kind == 'select' and #args == 2 then
    local chosen, wrong = database(args[2])
    db = chosen or db
    return wrong or {ok = 'OK'}
  elseif kind == 'keys' and #args == 2 then
    return list_keys(args[2])
  elseif kind == 'scan' and #args > 1 then
    return scan(args)
  elseif kind == 'dbsize' and #args == 1 then
    return #list_keys('*')
  elseif kind == 'randomkey' and #args == 1 then
    local found = list_keys('*')
    return #found > 0 and found[math.random(#found)]
  elseif kind == 'publish' and #args == 3 then
    if is_read_only then return permit_write() end
    messages[#messages + 1] = args
    return uses_counts and tonumber(ask(lower(args[1]), args[2])[1]) or 0
  elseif kind == 'cluster' then
    return {err = 'ERR This instance has cluster support disabled'}
  elseif kind == 'refused' or kind == 'info' and find(lower(table.concat(args, ' ')), 'keyspace') then
    stop("a script cannot call '" .. lower(args[1]) .. "', as it would act on one shard; send it as a command of its own")
  end
  return real.pcall(unpack(args))
end

local function call_between_databases(kind, args)
  local target, options, wrong = db, {}
  for i = kind == 'move' and 3 or 4, #args do
    if kind == 'move' or i > 4 and lower(args[i - 1]) == 'db' then target, wrong = database(args[i])
    elseif lower(args[i]) ~= 'db' or i == #args then options[#options + 1] = args[i] end
    if wrong then return wrong end
  end
  local from, to = touch(args[2]), touch(kind == 'move' and args[2] or args[3], target)
  if kind == 'move' and is_denied('MOVE', from.copy, '0') then return real.pcall('MOVE', from.copy, '0') end
  local reply = real.pcall('COPY', from.copy, to.copy, unpack(options))
  if reply ~= 1 then return reply end
  note(to)
  if kind == 'move' then
    real.call('DEL', from.copy)
    note(from, {'DEL', args[2]})
  end
  return reply
end

local layouts = {}
local function call(...)
  if problem then stop() end
  guesses = is_guessing and guesses + 1 or 0
  if guesses > 200000 then stop('') end
  local args = {...}
  for i = 1, math.max(select('#', ...), 1) do
    local arg = args[i]
    if type(arg) == 'number' then
      -- Each version of the server has its own way to spell a fraction.
      local text = arg % 1 == 0 and math.abs(arg) < 2 ^ 53 and format('%.0f', arg) or real.pcall('ECHO', arg)
      args[i] = type(text) == 'string' and text or format('%.17g', arg)
    elseif type(arg) ~= 'string' then
      return real.pcall(...)
    end
  end
  local name = args[1]:lower()
  local layout = layouts[name] or layout_of(' ' .. name .. ' ')
  layouts[name] = layout
  if layout.family then layout = layout_of(' ' .. name .. '|' .. lower(args[2] or '') .. ' ') end
  local kind = layout.kind
  if not layout.keyed then return call_keyless(kind, args) end

  local reply = layout.writes and permit_write(name)
  if reply then return reply end
  if kind == 'sort' and #args > 1 then return sort(args) end
  if kind == 'move' and #args == 3 or kind == 'copy' and #args > 2 then return call_between_databases(kind, args) end
  local mapped, written, count = {unpack(args)}, {}, 0
  each_key(layout, args, function(place, is_written)
    local key = touch(args[place])
    mapped[place], count = key.copy, count + 1
    if is_written and layout.writes then written[#written + 1] = {at = place, key = key} end
  end)
  if name == 'spop' and #args > 1 then return pop_members(touch(args[2]), mapped, args) end
  if find(name, '^[hsz]scan$') and #args > 2 then return scan_copy(touch(args[2]), mapped) end
  reply = real.pcall(unpack(mapped))
  local is_table = type(reply) == 'table'
  if is_table and reply.err then
    reply.err = reply.err:gsub(prefix .. '%d+:', '')
    return reply
  end
  if written[1] then note_writes(name, layout, args, written, count, reply) end
  if is_table and layout.pops then
    reply[1] = own_name(reply[1])
  elseif is_table and kind == 'streams' and reply.map then
    local streams = {}
    for copy, entries in pairs(reply.map) do streams[own_name(copy)] = entries end
    reply.map = streams
  elseif is_table and kind == 'streams' then
    for _, stream in ipairs(reply) do stream[1] = own_name(stream[1]) end
  end
  return reply
end

local function extended(base, own)
  for name, value in pairs(base) do
    if own[name] == nil then own[name] = value end
  end
  return setmetatable(own, {__index = base, __newindex = base})
end

local api = extended(real, {
  pcall = call,
  call = function(...)
    local reply = call(...)
    if type(reply) == 'table' and reply.err then error(reply) end
    return reply
  end,
  setresp = function(...)
    real.setresp(...)
    protocol = ...
  end,
  set_repl = function(...)
    real.set_repl(...)
    real.set_repl(real.REPL_NONE)
  end,
})

local function unless_stopped(...)
  if problem then stop() end
  return ...
end
local names, globals = {'redis', 'server', 'KEYS', 'ARGV', '_G', 'pcall', 'xpcall', 'loadstring', 'load', 'getfenv'}, {}
local function values()
  local list = {}
  for i, name in ipairs(names) do list[i] = rawget(globals, name) end
  return unpack(list, 1, #names)
end
globals.redis, globals.server, globals.KEYS, globals.ARGV = api, rawget(_G, 'server') and api, own_keys, own_args
globals._G = globals
globals.pcall = function(...) return unless_stopped(pcall(...)) end
globals.xpcall = function(...) return unless_stopped(xpcall(...)) end
globals.loadstring = function(code, name)
  local chunk, why = loadstring(code, name)
  if not chunk then return nil, why end
  return loadstring('local ' .. table.concat(names, ',') .. '=... return function(...) ' .. code .. '\nend', name or code)(values())
end
globals.load = rawget(_G, 'load') and function(read, name)
  local pieces = {}
  for piece in read do
    if piece == '' then break end
    pieces[#pieces + 1] = piece
  end
  return globals.loadstring(table.concat(pieces), name or '=(load)')
end
globals.getfenv = rawget(_G, 'getfenv') and function() return globals end

extended(_G, globals)

local failure, line = 0, 0
local is_done, result = xpcall(function() return body(values()) end, function(raised)
  failure = type(raised) ~= 'table' and 'ERR ' .. tostring(raised) or type(raised.err) == 'string' and raised.err or 'ERR unknown error'
  for level = 3, 40 do
    local found = tonumber(match(select(2, pcall(error, '', level)), ':(%d+): $') or '')
    if found and found <= lines then line = found break end
  end
end)
if not is_done and failure == 0 then failure = 'ERR ' .. tostring(result) end

local report = {}
for i, key in ipairs(touched) do
  local is_dumped = key.log and (key.is_whole or wants_dumps)
  local payload = is_dumped and real.pcall('DUMP', key.copy) or ''
  local expiry = is_dumped and real.pcall('PEXPIRETIME', key.copy) or 0
  if type(payload) ~= 'string' or type(expiry) ~= 'number' then problem = "the script's user may not run DUMP and PEXPIRETIME" end
  report[i] = {key.id, key.is_whole and 1 or key.log or 0, payload, format('%.0f', math.max(tonumber(expiry) or 0, 0))}
  if has_written then real.pcall('DEL', key.copy) end
end
-- Nobody could look at the lock while this ran, so the time does not count against its holder.
if has_written and real.pcall('HGET', record, 'holder') == token then real.pcall('HSET', record, 'since', '') end
if not is_done then result = nil end
return {problem or 0, report, questions, choices, messages, first_write or '', failure, line, {result}}
