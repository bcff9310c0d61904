// A client of the control protocol (docs/reference/protocol.md), for Node 18 or later.
// It sends a file in, has a cell compress it, and fetches the result:
//   hutch start --name demo && node node_client.mjs demo photo.png photo.png.gz
import { spawn } from "node:child_process";
import { readFile, writeFile } from "node:fs/promises";

const [sandbox, source, target] = process.argv.slice(2);
// Node can't check who holds a socket, and this does. It also works behind `ssh HOST`.
const link = spawn("hutch", ["connect", sandbox], { stdio: ["pipe", "pipe", "inherit"] });
link.stdin.on("error", () => {}); // The replies tell why.

// A message is a line of JSON, and then as many raw bytes as its `bytes` says.
const replies = (async function* () {
  let unread = Buffer.alloc(0), head = null;
  for await (const chunk of link.stdout) {
    unread = Buffer.concat([unread, chunk]);
    for (let end; head || (end = unread.indexOf("\n")) >= 0; head = null) {
      if (!head) [head, unread] = [JSON.parse(unread.subarray(0, end)), unread.subarray(end + 1)];
      const size = head.bytes ?? 0;
      if (unread.length < size) break;
      yield { ...head, bytes: unread.subarray(0, size) };
      unread = unread.subarray(size);
    }
  }
})();

function send(request, bytes = Buffer.alloc(0)) {
  link.stdin.write(JSON.stringify({ version: 1, ...request, bytes: bytes.length }) + "\n");
  link.stdin.write(bytes);
}

async function until(last, onReply = () => {}) {
  for (;;) {
    const { value: reply, done } = await replies.next();
    if (done) throw new Error("the sandbox has ended");
    if (reply.event === "error" || reply.error) throw new Error(JSON.stringify(reply.error ?? reply.message));
    if (reply.event === last) return;
    onReply(reply);
  }
}

send({ op: "file", call: "write", path: "in", timeout: 60 }, await readFile(source));
await until("file_done");

const code = `import gzip, pathlib
print("compressing", flush=True)
pathlib.Path("out").write_bytes(gzip.compress(pathlib.Path("in").read_bytes()))`;
send({ op: "run_cell", code, timeout: 60 });
await until("cell_done", ({ event, stream, bytes }) => {
  if (event === "output") process[stream].write(bytes);
  if (event === "result") console.log(`the cell's value is ${bytes}`);
});

const pieces = [];
send({ op: "file", call: "read", path: "out", timeout: 60 });
await until("file_done", ({ bytes }) => pieces.push(bytes));
await writeFile(target, pieces);
link.stdin.end();
