import { once } from 'node:events';
import { createServer, type IncomingMessage, type ServerResponse } from 'node:http';
import type { AddressInfo } from 'node:net';
import { buffer } from 'node:stream/consumers';

export type Handler = (request: IncomingMessage, body: Buffer, response: ServerResponse) => unknown;

export interface Server {
  readonly url: string;
  close(): void;
}

/** On a free loopback port. It does not keep the test process alive. */
export async function serve(handler: Handler): Promise<Server> {
  const server = createServer((request, response) => {
    buffer(request)
      .then((body) => handler(request, body, response))
      .catch(() => response.destroy());
  });
  await once(server.listen(0, '127.0.0.1').unref(), 'listening');
  return { url: `http://127.0.0.1:${(server.address() as AddressInfo).port}`, close: () => server.close() };
}
