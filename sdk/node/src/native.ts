import { existsSync } from "node:fs";
import { createRequire } from "node:module";
import { fileURLToPath } from "node:url";

export interface Item {
  json: string;
  data?: Buffer;
}

export interface NativeCall {
  next(): Promise<Item>;
  outcome(): Promise<Item>;
  send(json: string, data?: Uint8Array): Promise<Item>;
  cancel(): void;
}

export interface NativeClient {
  start(operation: string, json: string): NativeCall;
}

interface Native {
  Client: new (home?: string, host?: string, token?: string, on?: string) => NativeClient;
  useProgram(path: string): void;
}

export const native = createRequire(import.meta.url)("../native/marcot.node") as Native;

const program = fileURLToPath(new URL("../native/marcot", import.meta.url));
if (existsSync(program)) native.useProgram(program);
