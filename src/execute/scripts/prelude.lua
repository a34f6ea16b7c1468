-- Runs before a script whose keys are not stored under their own names, or that could get a wrong
-- answer from one shard. The script gets its own KEYS and ARGV back, and a `redis` that maps the
-- names in each call and in its reply. What it refuses ends the script, even in a protected call.
--
-- prelude.rs drops these comments, joins the lines and fills in SHAPES, BY_LAYOUT and GLOBALS.
-- wrapping.rs describes the arguments that follow the script's own, and refusals.rs completes the
-- errors. All of this runs for each call of a script, so every table and function has its price.
local redis, __slotmux = redis
do
  -- For the commands that the script spells out: how many arguments are keys, or -1 if all are.
  local shapes = {SHAPES}
  local real, KEYS, ARGV, type, select = redis, KEYS, ARGV, type, select
  local sub, find, match, lower = string.sub, string.find, string.match, string.lower
  local tail = #ARGV
  local own, declared, slot, plain = ARGV[tail - 4] + 0, ARGV[tail - 3] + 0, ARGV[tail - 2], ARGV[tail - 1]
  local db, pins = ARGV[tail - 5], {unpack(ARGV, own + 1, tail - 6)}
  local is_plain = db == '0' and (#pins == 0 or pins[3] == '!')
  -- The fields make room for 16 names, which is cheaper than growing to that.
  local stored, problem, last_here = {_ = nil, _ = nil, _ = nil, _ = nil, _ = nil, _ = nil, _ = nil, _ = nil, _ = nil}

  local function original(name)
    return sub(name, match(name, '^__slotmux:{.-}:%d+:()') or match(name, '^__slotmux:%d+:{....}()') or 1)
  end

  for i = tail, own + 1, -1 do ARGV[i] = nil end
  for i = #KEYS, declared + 1, -1 do KEYS[i] = nil end
  do
    -- Most keys have the prefix of the one before, and a pattern is slow.
    local prefix
    for i = 1, declared do
      local name, key = KEYS[i]
      if prefix and find(name, prefix, 1, true) == 1 then
        key = sub(name, #prefix + 1)
      else
        key = original(name)
        prefix = i < declared and key ~= name and sub(name, 1, #name - #key)
      end
      stored[key], KEYS[i] = name, key
    end
  end

  local function refuse(why)
    problem = problem or {err = 'ERR slotmux: ' .. why}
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
    local name = type(key) == 'string' and key or type(key) == 'number' and string.format('%.17g', key)
    if not name then return key end
    if find(name, '__slotmux:', 1, true) then
      return refuse("key names that contain '__slotmux:' are reserved")
    end
    local text, prefix, group = start and match(name, start) or name
    for i = 1, #pins, 3 do
      local pinned = pins[i]
      if sub(text, 1, #pinned) == pinned then
        if pins[i + 2] == '!' then
          return refuse("the script used '" .. sub(name, 1, 128) .. "', which keyspace.atomic covers")
        end
        prefix, group = pins[i + 1] ~= '' and pins[i + 1], pins[i + 2] ~= '' and i
        break
      elseif start and text ~= name and sub(pinned, 1, #text) == text then
        prefix = false
      end
    end
    if is_plain and not start then return name end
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
      if is_plain then
        local info = real.pcall('cluster', 'info')
        info = type(info) == 'string' and info or info.verbatim_string and info.verbatim_string.string
        if find(info or '', 'cluster_size:1%s') then return name end
      end
      return refuse("the script used '" .. sub(name, 1, 128) .. "', which is outside the slot of its KEYS")
    end
    name = prefix .. name
    if not start then stored[key] = name end
    return name
  end

  -- Whether an error says that the node does not have all the keys of a command.
  local function is_elsewhere(reply)
    local err = type(reply) == 'table' and reply.err
    return err and (find(err, '^ERR .* a non local key') or find(err, "^ERR .*hash to the same slot")
      or find(err, '^ERR .* during rehashing of the slot'))
  end

  BY_LAYOUT

  local function call(target, ...)
    local name, key = ...
    local shape, reply = shapes[name]
    if not shape then
      -- The server has an error for that.
      if type(name) ~= 'string' then return target(...), true end
      shape = layout_of(lower(name)) or 1
      shapes[name] = shape
    end
    if key and (shape == 1 or shape == -1 and select('#', ...) == 2) then
      key = stored[key] or store(key)
      reply = problem or target(name, key, select(3, ...))
    elseif type(shape) == 'table' then
      reply = call_by_layout(target, shape, ...)
    else
      local count, args = select('#', ...), {...}
      for i = 2, shape < 0 and count or shape + 1 do args[i] = stored[args[i]] or store(args[i]) end
      reply = problem or target(unpack(args, 1, count))
    end
    if type(reply) ~= 'table' or not reply.err then return reply end
    if is_elsewhere(reply) then problem = reply end
    reply.err = reply.err:gsub('__slotmux:{.-}:%d+:', ''):gsub('__slotmux:%d+:{....}', '')
    return reply, true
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
      local reply, has_failed = call(real.pcall, ...)
      if has_failed then raise(reply) end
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
