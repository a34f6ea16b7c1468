local record, time = KEYS[1], redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- Returns whether the node is full. It then refuses only the first write of a script.
local function set(...)
  if type(redis.pcall('HSET', record, ...)) == 'number' then return false end
  redis.call('HDEL', record, '')
  redis.call('HSET', record, ...)
  return true
end

-- A holder that has shown a sign of life has no time, and the next to look starts the clock.
local function is_old(since, term)
  if tonumber(since) then return math.abs(now - since) >= term + 0 end
  set('since', string.format('%.0f', now))
  return false
end
