-- Runs before a script whose keys are not stored under their own names. The script gets its own
-- KEYS and ARGV back, and a `redis` that maps the names in each call and in its reply.
--
-- prelude.rs drops these comments, joins the lines and fills in LAYOUTS. wrapping.rs describes
-- the arguments that follow the script's own.
local redis, server = redis
do
  local real, KEYS, ARGV, type, select = redis, KEYS, ARGV, type, select
  local sub, find, match, lower = string.sub, string.find, string.match, string.lower
  local tail = #ARGV
  local own, declared, slot, plain = ARGV[tail - 4] + 0, ARGV[tail - 3] + 0, ARGV[tail - 2], ARGV[tail - 1]
  local pins = {unpack(ARGV, own + 1, tail - 5)}
  local stored, layouts, problem = {}, {}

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

  -- The stored form of a key. With `start` it is a pattern, and `start` matches its literal part.
  local function store(key, start)
    local name = type(key) == 'number' and string.format('%.17g', key) or key
    if type(name) ~= 'string' then return key end
    if find(name, '__slotmux:', 1, true) then
      return refuse("key names that contain '__slotmux:' are reserved")
    end
    local text, prefix = start and match(name, start) or name
    for i = 1, #pins, 2 do
      local pinned = pins[i]
      if sub(text, 1, #pinned) == pinned then
        prefix = pins[i + 1] ~= '' and pins[i + 1]
        break
      elseif start and sub(pinned, 1, #text) == text then
        prefix = false
      end
    end
    if prefix == nil then
      -- CRC-16/XMODEM of the hash tag. Only a tag settles the slot of a pattern.
      local hashed, crc = match(text, '^[^{]*{([^}]+)}') or not start and text, 0
      local xor = bit.bxor
      for i = 1, hashed and #hashed or 0 do
        local x = xor((crc - crc % 256) / 256, string.byte(hashed, i))
        x = xor(x, (x - x % 16) / 16)
        crc = xor(crc * 256, x * 4096, x * 32, x) % 65536
      end
      prefix = hashed and crc % 16384 == slot + 0 and plain
    end
    if not prefix then
      return refuse("the script used '" .. sub(name, 1, 128) .. "', which is outside the slot of its KEYS; cover all of its keys with one entry of keyspace.pins")
    end
    if not start then stored[key] = prefix .. name end
    return prefix .. name
  end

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
    local kind = layout.kind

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
    while kind and i < count do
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
          layout, args[i] = {}, store(given[i], glob)
        end
      elseif kind == 'copy' then
        if option == 'db' and i > 2 then kind = 'refused' end
      elseif option == 'store' or option == 'storedist' then
        i = i + 1
        map(i, i, 1)
      elseif option == 'by' or option == 'get' then
        i = i + 1
        if find(word(i) or '', '*', 1, true) or option == 'get' and given[i] ~= '#' then
          map(i, i, 1, '^[^*]*')
        end
      end
      i = i + 1
    end
    if kind == 'keys' then
      map(1, 1, 1, glob)
    elseif layout.kind == 'scan' and count > 0 then
      args[count + 1], args[count + 2], count = 'match', store('*', glob), count + 2
    elseif kind == 'refused' then
      refuse("a script cannot call '" .. lower(name) .. "' in a numbered database or one with keyspace.pins, as it would act on a whole shard")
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
      for i = 1, #keys do keys[i] = original(keys[i]) end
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
    problem = nil
    if layout or not key then
      reply = call_by_layout(target, layout or {}, ...)
    else
      key = stored[key] or store(key)
      reply = problem or target(name, key, select(3, ...))
    end
    if type(reply) ~= 'table' or not reply.err then return reply end
    reply.err = reply.err:gsub('__slotmux:{.-}:%d+:', ''):gsub('__slotmux:%d+:{....}', '')
    return reply
  end

  redis = setmetatable({
    pcall = function(...) return call(real.pcall, ...) end,
    acl_check_cmd = function(...) return call(real.acl_check_cmd, ...) == true end,
    call = function(...)
      local reply = call(real.pcall, ...)
      if type(reply) ~= 'table' or not reply.err then return reply end
      -- The server's error handler notes this line in the error; the caller's takes its place.
      local line = match(select(2, pcall(error, '', 3)) .. select(2, pcall(error, '', 4)), ':(%d+):')
      error(setmetatable(reply, {__newindex = function(_, field, value)
        rawset(reply, field, field == 'line' and line or value)
      end}))
    end,
  }, {__index = real})
  server = redis
end;
