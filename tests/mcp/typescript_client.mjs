// The TypeScript SDK's client, which checks more than Python's: node typescript_client.mjs SDK URL CALLS.
import { pathToFileURL } from "node:url";

const [sdk, url, calls] = process.argv.slice(2);
const load = (file) => import(pathToFileURL(`${sdk}/dist/esm/client/${file}.js`));
const { Client } = await load("index");
const { StreamableHTTPClientTransport } = await load("streamableHttp");

const client = new Client({ name: "test", version: "1" });
await client.connect(new StreamableHTTPClientTransport(new URL(url)));
const { tools } = await client.listTools();
const results = [];
for (const [name, result] of JSON.parse(calls)) {
  results.push(await client.callTool({ name, arguments: { result } }).catch((error) => ({ thrown: `${error}` })));
}
const task = [];
for await (const step of client.experimental.tasks.callToolStream({ name: "test_count", arguments: { key: "typescript" } })) {
  task.push(step.error ? { thrown: `${step.error}` } : step);
}
console.log(JSON.stringify({ tools, results, task }));
await client.close();
