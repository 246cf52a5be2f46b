local NOT_FOUND = 5
local UNIMPLEMENTED = 12
function envoy_on_response(response)
  response:headers():remove("content-length")
  local code, reason
  -- The bridge emits one chunk. Buffering the whole body would never deliver its trailers.
  for chunk in response:bodyChunks() do
    -- The 5-byte frame header, field 1 with the code, and field 2 with its length and the reason.
    code, reason = chunk:getBytes(0, chunk:length()):match("^.....\8(.)\18[\128-\255]*.(.*)")
    if code then chunk:setBytes("") end
  end
  if not code then return end
  local function escape_byte(byte) return ("%%%02X"):format(byte:byte()) end
  response:trailers():replace("grpc-status", code:byte() == NOT_FOUND and UNIMPLEMENTED or code:byte())
  response:trailers():replace("grpc-message", (reason:gsub("[^ -$&-~]", escape_byte)))
end
