-- Takes a slot's lock, unless the claim has it already, and runs the probes.
-- KEYS: the record, an absent key.
-- ARGV: claim, term, whether to join the line, the bytes that may be copied, the probes.
local claim, is_full = ARGV[1], false
local holder, since, packed = unpack(redis.call('HMGET', record, 'holder', 'since', 'line'))
if not holder or holder:sub(1, #claim + 1) ~= claim .. ' ' then
  -- A waiter loses its place when it has not asked for a quarter of a second.
  local line, place = {}, nil
  for _, waiter in ipairs(packed and cmsgpack.unpack(packed) or {}) do
    if waiter[1] == claim then waiter[2], place = now, #line + 1 end
    if math.abs(now - waiter[2]) < 250 then line[#line + 1] = waiter end
  end
  if holder or #line > 0 and place ~= 1 then
    if ARGV[3] == '1' then
      line[place or #line + 1] = {claim, now}
      set('line', cmsgpack.pack(line))
    end
    return holder and is_old(since, ARGV[2]) and holder or 0
  end
  holder = claim .. ' ' .. time[1] .. string.format('%06d', time[2])
  is_full = set('holder', holder, 'since', string.format('%.0f', now))
  table.remove(line, 1)
  if #line > 0 then set('line', cmsgpack.pack(line)) elseif packed then redis.call('HDEL', record, 'line') end
end

local room = ARGV[4] + 0

-- A probe for DUMP gets the expiry too. For a key that does not fit, it gets the size instead.
local function probe(name, key, ...)
  if name ~= 'DUMP' then return redis.pcall(name, key, ...) end
  local expiry = redis.call('PEXPIRETIME', key)
  if expiry == -2 then return {} end
  -- The estimate is of memory, which can be several times the dump.
  local size = tonumber(redis.pcall('MEMORY', 'USAGE', key)) or 0
  if size > 4 * room + 4096 then return size end
  local dump = redis.call('DUMP', key)
  if #dump > room then return #dump end
  room = room - #dump
  return {dump, string.format('%.0f', math.max(expiry, 0))}
end

local function probe_or_fail(...)
  local is_done, reply = pcall(probe, ...)
  return not is_done and (type(reply) == 'table' and reply or {err = reply}) or reply
end

return {holder, is_full and 1 or 0, call_all({pcall = probe_or_fail}, ARGV, 5)}
