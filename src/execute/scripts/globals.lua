-- Ends the prelude of a script that can catch errors or look at its globals. prelude.rs puts
-- `__slotmux.` before each use of a global that is replaced here.
--
-- The script sees `_G`, `redis` and `coroutine` through views: empty tables, so that every write
-- fails as it does on the real ones, which the replaced functions see through.
local G, reals, changes = _G, {}, {}
local function view(table, changed)
  local shown = setmetatable({}, {
    __index = setmetatable(changed, {__index = table}),
    __newindex = function()
      raise({err = 'ERR ' .. select(2, pcall(error, '', 3)) .. 'Attempt to modify a readonly table'})
    end,
  })
  reals[shown], changes[shown] = table, changed
  return shown
end
local function seen(table, key, value)
  return changes[table] and rawget(changes[table], key) or value
end
local function step(table, key)
  local key, value = next(reals[table] or table, key)
  if key == nil then return nil end
  return key, seen(table, key, value)
end
local function unless_refused(...)
  if problem then error(problem) end
  return ...
end
local function compile(code, name)
  local chunk, why = loadstring(code, name)
  if not chunk then return nil, why end
  local names, values = {}, {}
  for name, value in next, changes[__slotmux] do
    names[#names + 1], values[#names + 1] = name, value
  end
  local scope = 'local ' .. table.concat(names, ',') .. '=... return function(...) '
  return loadstring(scope .. code .. '\nend', name or code)(unpack(values))
end

local globals = {
  pcall = function(...) return unless_refused(pcall(...)) end,
  xpcall = function(...) return unless_refused(xpcall(...)) end,
  coroutine = view(coroutine, {
    resume = function(...) return unless_refused(coroutine.resume(...)) end,
  }),
  loadstring = compile,
  load = function(read, name)
    local pieces = {}
    local chunk, why = unless_refused(load(function()
      local piece = read()
      pieces[#pieces + 1] = piece
      return piece
    end, name))
    if not chunk then return nil, why end
    return compile(table.concat(pieces), name or '=(load)')
  end,
  next = step,
  pairs = function(table)
    if reals[table] then return step, table, nil end
    return pairs(table)
  end,
  rawget = function(table, key) return seen(table, key, rawget(reals[table] or table, key)) end,
  rawset = function(table, ...) return rawset(reals[table] or table, ...) end,
  getmetatable = function(value) return getmetatable(reals[value] or value) end,
  setmetatable = function(table, ...) return setmetatable(reals[table] or table, ...) end,
}
__slotmux, redis = view(G, globals), view(real, api)
globals._G, globals.redis, globals.server = __slotmux, redis, rawget(G, 'server') and redis
-- Only the first releases of Redis 7 have it.
globals.getfenv = rawget(G, 'getfenv') and function(level)
  local found = getfenv(level == nil and 2 or type(level) == 'number' and level > 0 and level + 1 or level)
  return found == G and __slotmux or found
end
