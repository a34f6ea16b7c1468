//! A script behind the prelude finds its globals as on a standalone server.

use super::*;
use crate::databases::places::*;
use crate::support::*;

const NAMES: &str = "local function names(t)
    local found = {}
    for name, value in pairs(t) do found[#found + 1] = name .. ' ' .. type(value) end
    table.sort(found)
    return found
end ";

const LOOKS: &str = "
    return type(rawget(_G, 'server'))
    return server.call('incr', KEYS[1])
    local server = rawget(_G, 'server') or redis return server.call('incr', KEYS[1])
    local t = {server = 1} return t.server
    return {rawget(_G, 'KEYS'), rawget(_G, 'ARGV')}
    return names(redis)
    return names(_G)
    return names(coroutine)
    return {type(getmetatable(redis)), names(getmetatable(_G))}
    return {_G._G == _G, _G.redis == redis, rawget(redis, 'call') == redis.call, #redis}
    return getfenv(1).redis.call('incr', KEYS[1])
    return rawget(_G, 'redis').call('incr', KEYS[1])
    return rawget(redis, 'pcall')('incr', KEYS[1])
    return _G['red' .. 'is']['ca' .. 'll']('incr', KEYS[1])
    for name, f in pairs(redis) do if name == 'call' then return f('incr', KEYS[1]) end end
    for name, t in next, _G do if name == 'redis' then return t.call('incr', KEYS[1]) end end
    local s = {'return redis.', 'call(...)'} return load(function() return table.remove(s, 1) end)('incr', KEYS[1])
    return _G.loadstring('return _G.rawget(_G, ...)')('redis').call('incr', KEYS[1])
    return loadstring('return loadstring(...)')('return redis.call(...)')('incr', KEYS[1])
    return {load(function() return {} end)}
    return coroutine.wrap(function() return redis.call('incr', KEYS[1]) end)()
    return {coroutine.resume(coroutine.create(function() return 1, 2 end))}
    return {xpcall(function() error('mine') end, function(e) return e end)}
    return {pcall(error, 'mine')}
    redis.call = nil
    redis = 1
    _G.x = 1
    return _G.missing";

fn look_around() {
    compare_in(&[NUMBERED, PINNED], |pair| {
        for look in LOOKS.lines().skip(1) {
            pair.check(eval(&format!("{NAMES}{look}"), "1 a x"));
        }
        for change in ["rawset, redis, 'x', 1", "setmetatable, _G, {}", "setmetatable, redis, {}"] {
            pair.check(eval(&format!("return (pcall({change}))"), "0"));
        }
    });
}

#[test]
fn the_prelude_does_not_show() {
    look_around();
}

#[test]
#[ignore = "needs Redis 8 or Valkey 9"]
fn the_prelude_does_not_show_on_newer_servers() {
    assert!(Cluster::start().redis_version() > (7, 0));
    look_around();
}
