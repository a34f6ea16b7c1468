-- The part of the prelude for calls that `shapes` does not cover. prelude.rs fills in LAYOUTS.

-- False if the first argument is the only key, which holds for most commands.
local function layout_of(c)
  LAYOUTS
  return false
end

local function call_by_layout(target, layout, name, ...)
  local count, given, args = select('#', ...), {...}, {...}
  -- The server reads an option up to a zero byte.
  local function word(i)
    return type(given[i]) == 'string' and match(lower(given[i]), '^%Z*')
  end
  local function map(first, last, step, start)
    for i = first, last <= count and last or 0, step do args[i] = store(given[i], start) end
  end
  local glob = '^[^*?[\\]*'
  if layout.family then layout = layout_of(lower(name) .. '|' .. (word(1) or '')) or {} end
  local kind, pattern = layout.kind

  for _, spec in ipairs(layout) do
    local first = spec.at
    if spec.word then
      local step = first < 0 and -1 or 1
      first = first % (count + 1)
      while given[first] and word(first) ~= spec.word do first = first + step end
      first = given[first] and first + 1 or count + 1
    end
    local last, step = spec.last, spec.step or 1
    if spec.count then
      last = ((tonumber(given[first + spec.count]) or 0) - 1) * step
      first = first + spec.first
    elseif last < 0 then
      last = last + math.floor((count + 1 - first) / (spec.share or 1))
    end
    map(first, first + last, step)
  end

  local i = kind == 'streams' and 1 or kind == 'radius' and 5 or 2
  for at = 1, kind == 'info' and count or 0 do
    if word(at) == 'keyspace' then kind = 'refused' end
  end
  while kind and kind ~= 'info' and i < count do
    local option = word(i)
    if kind == 'streams' then
      if option == 'streams' then
        if (count - i) % 2 == 0 then map(i + 1, (count + i) / 2, 1) end
        break
      end
      i = i + (option == 'group' and 2 or option == 'noack' and 0 or 1)
    elseif kind == 'scan' then
      i = i + 1
      if option == 'match' then
        pattern = i
      end
    elseif kind == 'copy' then
      if option == 'db' and i > 2 then
        i = i + 1
        if tostring(given[i]) == db then args[i] = 0 else kind = 'refused' end
      end
    elseif option == 'store' or option == 'storedist' then
      i = i + 1
      map(i, i, 1)
    elseif (option == 'by' or option == 'get') and kind == 'sort' then
      i = i + 1
      if find(word(i) or '', '*', 1, true) or option == 'get' and given[i] ~= '#' then
        map(i, i, 1, not is_plain and '^[^*]*')
      end
    end
    i = i + 1
  end
  if kind == 'scan' and not pattern and count > 0 then
    args[count + 1], given[count + 2], pattern, count = 'match', '*', count + 2, count + 2
  end
  pattern = kind == 'keys' and count == 1 and 1 or pattern
  if pattern then
    map(pattern, pattern, 1, glob)
    -- A slot that is migrating is split between two nodes, and refuses two missing keys.
    local probe = type(args[pattern]) == 'string' and match(args[pattern], '^[^{]*{[^}*?]+}')
    if probe and is_elsewhere(real.pcall('exists', args[pattern] .. '__slotmux:1', args[pattern] .. '__slotmux:2')) then
      refuse('the script listed keys while their slot was migrating; try again')
    end
  elseif kind == 'cluster' then
    return {err = 'ERR This instance has cluster support disabled'}
  elseif kind == 'select' and tostring(given[1]) == db then
    args[1] = 0
  elseif kind == 'refused' or kind == 'select' then
    refuse("a script cannot call '" .. lower(name) .. "'")
  end

  local reply = problem or target(name, unpack(args, 1, count))
  if type(reply) ~= 'table' or reply.err then return reply end
  if layout.pops then
    reply[1] = original(reply[1])
  elseif kind == 'streams' and reply.map then
    local streams = {}
    for key, entries in pairs(reply.map) do streams[original(key)] = entries end
    reply.map = streams
  elseif kind == 'streams' then
    for _, stream in ipairs(reply) do stream[1] = original(stream[1]) end
  elseif kind == 'keys' or kind == 'scan' then
    local keys = kind == 'scan' and reply[2] or reply
    local shown = 0
    for i = 1, #keys do
      local key = is_plain and keys[i] or original(keys[i])
      keys[i] = nil
      if not find(key, '__slotmux:', 1, true) then
        shown = shown + 1
        keys[shown] = key
      end
    end
  end
  return reply
end
