// Serves HTTPS on two ports of loopback, and prints them. It notes what each request brought in `seen`, serves the
// files in `site` to those who bring credentials, and otherwise echoes the credentials.
const { createHash } = require("node:crypto");
const fs = require("node:fs");
const http2 = require("node:http2");
const { gzipSync } = require("node:zlib");

function note(request, body) {
  const { authorization, "x-vault-token": token } = request.headers;
  const sent = authorization ?? token ?? "";
  const plain = sent.startsWith("Basic ") ? atob(sent.slice(6)) : sent;
  fs.appendFileSync("seen", `${request.httpVersion} ${plain} ${body}`.trim() + "\n");
  return sent;
}

async function answer(request, response) {
  const sent = note(request, Buffer.concat(await request.toArray()));
  const path = request.url.split("?")[0];
  if (path.startsWith("/site/")) {
    const file = `.${path}${path.endsWith("/") ? "index.html" : ""}`;
    const status = !sent ? 401 : fs.existsSync(file) ? 200 : 404;
    response.writeHead(status, { "www-authenticate": "Basic", "content-type": "text/html" });
    return response.end(status === 200 ? fs.readFileSync(file) : "");
  }
  const text = path.startsWith("/v1/") ? JSON.stringify({ data: { sent } }) : sent;
  const gzip = request.headers["accept-encoding"]?.includes("gzip");
  response.writeHead(200, { "x-sent": sent, ...(gzip && { "content-encoding": "gzip" }) });
  response.end(gzip ? gzipSync(text) : text);
}

function upgrade(request, socket) {
  const sent = note(request, "");
  const key = `${request.headers["sec-websocket-key"]}258EAFA5-E914-47DA-95CA-C5AB0DC85B11`;
  const accept = createHash("sha1").update(key).digest("base64");
  socket.on("error", () => {});
  socket.write(`HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: ${accept}\r\n\r\n`);
  socket.write(Buffer.from([0x81, sent.length, ...Buffer.from(sent)]));
}

const options = { key: fs.readFileSync("key.pem"), cert: fs.readFileSync("cert.pem"), allowHTTP1: true };
const listen = (ready) => {
  const server = http2.createSecureServer(options, answer).on("upgrade", upgrade);
  server.listen(0, "127.0.0.1", () => ready(server.address().port));
};
Promise.all([new Promise(listen), new Promise(listen)]).then((ports) => console.log(...ports, "ready"));
