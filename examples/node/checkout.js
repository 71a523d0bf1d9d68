// Records an order, and sends the job that will ship it: both or neither.
//
//   spez queue sql jobs > send.sql
//   node checkout.js projects/P/instances/I/databases/D order-1 teapot
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { Spanner } from "@google-cloud/spanner";

const send = readFileSync(new URL("send.sql", import.meta.url), "utf8");
const [name, id, item] = process.argv.slice(2);
const [, projectId, , instanceId, , databaseId] = name.split("/");
const spanner = new Spanner({ projectId });
const database = spanner.instance(instanceId).database(databaseId);

try {
  await database.runTransactionAsync(async (tx) => {
    tx.insert("Orders", { ID: id, Item: item });
    await tx.runUpdate({
      sql: send,
      params: { key: randomUUID(), payload: Buffer.from(JSON.stringify({ id, item })) },
    });
    await tx.commit();
  });
  console.log(`placed ${id}`);
} finally {
  await database.close();
  spanner.close();
}
