/// <reference lib="esnext.disposable" preserve="true" />

export type { CallOptions, Source } from "./call.js";
export type { ClientOptions } from "./handles.js";
export { Secret } from "./secret.js";
export type { Connection, Feed, Job, Output } from "./streams.js";
export type * from "./surface.js";
export { Client, Sandbox } from "./surface.js";
export type * from "./types.js";
export { CommandError, MarcotError } from "./wire.js";
