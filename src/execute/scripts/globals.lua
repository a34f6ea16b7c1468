-- Follows the prelude in the few scripts that could reach the real `redis` through the globals.
local _G, loadstring = setmetatable({redis = redis, server = redis}, {__index = _G}), loadstring
do
  local compile = loadstring
  loadstring = function(code, name)
    local chunk, problem = compile(code, name)
    if not chunk then return nil, problem end
    local scope = 'local redis, server, _G, loadstring = ... return function(...) '
    return compile(scope .. code .. '\nend', name or code)(redis, redis, _G, loadstring)
  end
end;
