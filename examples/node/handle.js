// Handles the jobs that Spez posts to it.
//
//   export SPEZ_WEBHOOK_SECRET=whsec_$(openssl rand -base64 32)
//   node handle.js &
//   spez queue push jobs --url http://127.0.0.1:8080/
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import { Webhook } from "standardwebhooks";

const webhook = new Webhook(process.env.SPEZ_WEBHOOK_SECRET);

// Returns the status that tells Spez what to do with the job.
async function handle(request) {
  let job;
  try {
    job = webhook.verify(await text(request), request.headers);
  } catch {
    return 401;
  }
  const order = JSON.parse(job.payload);
  if (!order.item) {
    return 422; // no retry can mend it, so it becomes a dead letter
  }
  // A job can come twice. The header webhook-id is the same each time.
  console.log(`shipping a ${order.item} for ${order.id}`);
  return 204;
}

const server = createServer(async (request, response) => {
  response.writeHead(await handle(request).catch(() => 500)).end();
});
server.listen(process.env.PORT ?? 8080, "127.0.0.1", () => {
  console.log(`listening on http://127.0.0.1:${server.address().port}/`);
});
