-- Runs before a script whose keys are not stored under their own names, or that could get a wrong
-- answer from one shard. The script gets its own KEYS and ARGV back, and a `redis` that maps the
-- names in each call and in its reply. What it refuses ends the script, even in a protected call.
--
-- prelude.rs drops these comments, joins the lines and fills in LAYOUTS and GLOBALS. wrapping.rs
-- describes the arguments that follow the script's own, and refusals.rs completes the errors.
local redis, __slotmux = redis
do
  local real, KEYS, ARGV, type, select = redis, KEYS, ARGV, type, select
  local sub, find, match, lower = string.sub, string.find, string.match, string.lower
  local tail = #ARGV
  local own, declared, slot, plain = ARGV[tail - 4] + 0, ARGV[tail - 3] + 0, ARGV[tail - 2], ARGV[tail - 1]
  local db, pins = ARGV[tail - 5], {unpack(ARGV, own + 1, tail - 6)}
  local is_plain = db == '0' and #pins == 0
  local stored, layouts, problem, last_here = {}, {}

  local function original(name)
    return sub(name, match(name, '^__slotmux:{.-}:%d+:()') or match(name, '^__slotmux:%d+:{....}()') or 1)
  end

  for i = tail, own + 1, -1 do ARGV[i] = nil end
  for i = #KEYS, declared + 1, -1 do KEYS[i] = nil end
  for i = 1, declared do
    local key = original(KEYS[i])
    stored[key], KEYS[i] = KEYS[i], key
  end

  local function refuse(why)
    problem = problem or {err = 'ERR slotmux: ' .. why}
  end

  local function has_one_shard()
    local info = real.pcall('cluster', 'info')
    info = type(info) == 'string' and info or info.verbatim_string and info.verbatim_string.string
    return find(info or '', 'cluster_size:1%s')
  end

  -- By CRC-16/XMODEM of the hash tag. Only a tag settles the slot of a name that is not whole.
  local function is_here(text, is_whole)
    local hashed, crc, xor = match(text, '^[^{]*{([^}]+)}') or is_whole and text, 0, bit.bxor
    if not hashed or hashed == last_here then return hashed end
    for i = 1, #hashed do
      local x = xor((crc - crc % 256) / 256, string.byte(hashed, i))
      x = xor(x, (x - x % 16) / 16)
      crc = xor(crc * 256, x * 4096, x * 32, x) % 65536
    end
    last_here = crc % 16384 == slot + 0 and hashed
    return last_here
  end

  -- The stored form of a key. With `start` it is a pattern, and `start` matches its literal part.
  local function store(key, start)
    local name = type(key) == 'number' and string.format('%.17g', key) or key
    if type(name) ~= 'string' then return key end
    if find(name, '__slotmux:', 1, true) then
      return refuse("key names that contain '__slotmux:' are reserved")
    end
    if is_plain and not start then return name end
    local text, prefix, group = start and match(name, start) or name
    for i = 1, #pins, 3 do
      local pinned = pins[i]
      if sub(text, 1, #pinned) == pinned then
        prefix, group = pins[i + 1] ~= '' and pins[i + 1], pins[i + 2] ~= '' and i
        break
      elseif start and text ~= name and sub(pinned, 1, #text) == text then
        prefix = false
      end
    end
    if group then
      local rest, ending = sub(text, #pins[group] + 1), sub(pins[group + 2], 2)
      local at = ending ~= '' and find(rest, ending, 1, true)
      local is_whole = at or text == name
      rest = sub(rest, 1, at and at - 1 or is_whole and -1 or -math.max(#ending, 1))
      prefix = is_here(rest, is_whole) and prefix
    elseif prefix == nil then
      prefix = is_here(text, text == name) and plain
    end
    if not prefix then
      if is_plain and has_one_shard() then return name end
      return refuse("the script used '" .. sub(name, 1, 128) .. "', which is outside the slot of its KEYS")
    end
    if not start then stored[key] = prefix .. name end
    return prefix .. name
  end

  -- False if the first argument is the only key, which holds for most commands.
  local function layout_of(c)
    LAYOUTS
    return false
  end

  -- Whether an error says that the node does not have all the keys of a command.
  local function is_elsewhere(reply)
    local err = type(reply) == 'table' and reply.err
    return err and (find(err, '^ERR .* a non local key') or find(err, "^ERR .*hash to the same slot")
      or find(err, '^ERR .* during rehashing of the slot'))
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

  local function call(target, ...)
    local name, key = ...
    if type(name) ~= 'string' then return target(...) end
    local layout, reply = layouts[name]
    if layout == nil then
      layout = layout_of(lower(name))
      layouts[name] = layout
    end
    if layout or not key then
      reply = call_by_layout(target, layout or {}, ...)
    else
      key = stored[key] or store(key)
      reply = problem or target(name, key, select(3, ...))
    end
    if type(reply) ~= 'table' or not reply.err then return reply end
    if is_elsewhere(reply) then problem = reply end
    reply.err = reply.err:gsub('__slotmux:{.-}:%d+:', ''):gsub('__slotmux:%d+:{....}', '')
    return reply
  end

  -- The server's error handler notes this line in the error; the script's own takes its place.
  local function raise(reply)
    local line = match(select(2, pcall(error, '', 4)) .. select(2, pcall(error, '', 5)), ':(%d+):')
    error(setmetatable(reply, {__newindex = function(_, field, value)
      rawset(reply, field, field == 'line' and line or value)
    end}))
  end

  local api = {
    call = function(...)
      local reply = call(real.pcall, ...)
      if type(reply) == 'table' and reply.err then raise(reply) end
      return reply
    end,
    pcall = function(...)
      local reply = call(real.pcall, ...)
      if problem then raise(problem) end
      return reply
    end,
    acl_check_cmd = function(...)
      local verdict = call(real.acl_check_cmd, ...)
      problem = nil
      if type(verdict) == 'table' then return real.acl_check_cmd(...) end
      return verdict
    end,
  }
  redis = setmetatable(api, {__index = real})
  GLOBALS
end;
