// The official servers take no address to listen on. This keeps them on loopback, and keeps `listen` synchronous.
const { prototype } = require("net").Server;
const listen = prototype._listen2;
prototype._listen2 = function (_address, port, _family, ...rest) {
  return listen.call(this, "127.0.0.1", port, 4, ...rest);
};
