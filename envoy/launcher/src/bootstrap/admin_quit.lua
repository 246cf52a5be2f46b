-- Envoy stops its workers before one could relay the response to /quitquitquit, so this responds without waiting.
local TIMEOUT_MS = 5000
local IS_ASYNCHRONOUS = true
function envoy_on_request(request)
  local headers = {[":method"] = "POST", [":path"] = "/quitquitquit", [":authority"] = "localhost"}
  request:httpCall("admin", headers, "", TIMEOUT_MS, IS_ASYNCHRONOUS)
  request:respond({[":status"] = "200"}, "OK\n")
end
