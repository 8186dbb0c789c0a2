// The TypeScript SDK's OAuth client: node typescript_oauth.mjs SDK URL REDIRECT.
// It prints the address for the browser, reads the code, and calls a tool before and after a refresh.
import { once } from "node:events";
import { pathToFileURL } from "node:url";

const [sdk, url, redirectUrl] = process.argv.slice(2);
const load = (file) => import(pathToFileURL(`${sdk}/dist/esm/client/${file}.js`));
const { Client } = await load("index");
const { StreamableHTTPClientTransport } = await load("streamableHttp");

const kept = {};
const authProvider = {
  redirectUrl,
  clientMetadata: { client_name: "TypeScript", redirect_uris: [redirectUrl], token_endpoint_auth_method: "client_secret_post" },
  clientInformation: () => kept.client,
  saveClientInformation: (client) => (kept.client = client),
  tokens: () => kept.tokens,
  saveTokens: (tokens) => (kept.tokens = tokens),
  codeVerifier: () => kept.verifier,
  saveCodeVerifier: (verifier) => (kept.verifier = verifier),
  redirectToAuthorization: (address) => console.log(`${address}`),
};
const transport = () => new StreamableHTTPClientTransport(new URL(url), { authProvider });

const first = transport();
await new Client({ name: "test", version: "1" }).connect(first).catch(() => {});
await first.finishAuth(`${await once(process.stdin, "data")}`.trim());

const client = new Client({ name: "test", version: "1" });
await client.connect(transport());
const call = () => client.callTool({ name: "tasks_discover", arguments: {} });
const [before, refreshToken] = [await call(), kept.tokens.refresh_token];
kept.tokens.access_token = "lost";
const after = await call();
console.log(JSON.stringify({ errors: [!!before.isError, !!after.isError], rotated: refreshToken !== kept.tokens.refresh_token }));
await client.close();
