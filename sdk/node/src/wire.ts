// JavaScript's values to JSON, and back.

import { Secret, reveal } from "./secret.js";
import { shapes } from "./shapes.js";
import type { Code, ErrorInfo, ExecResult, Started } from "./types.js";

export type Json = Record<string, unknown>;

/** A failure: its cause, and where there is one, the remedy. */
export class MarcotError extends Error {
  override name = "MarcotError";
  /** Stable, as messages are not. */
  readonly code: Code | "command_failed";
  readonly hint?: string;
  /** Whether the command ran, for operations that run one. */
  declare readonly started?: Started;
  declare readonly errno?: number;
  /** The paths that conflict. */
  declare readonly paths?: string[];

  constructor({ code, message, hint, ...more }: Partial<Omit<ErrorInfo, "code">> & Pick<MarcotError, "code">) {
    super(message);
    this.code = code;
    this.hint = hint ?? undefined;
    Object.assign(this, more);
  }
}

/** A command that was run with `check` did not exit with 0. */
export class CommandError extends MarcotError {
  override name = "CommandError";

  constructor(readonly result: ExecResult) {
    const how = result.timedOut ? "timed out" : `exited with ${String(result.exitCode)}`;
    const said = (result.stderr || result.stdout).trim().slice(-2000);
    super({ code: "command_failed", message: `the command ${how}${said && ": "}${said}` });
  }
}

function remembered(rename: (key: string) => string): (key: string) => string {
  const known = new Map<string, string>();
  return (key) => known.get(key) ?? (known.set(key, rename(key)), rename(key));
}

const snake = remembered((key) => key.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`));
const camel = remembered((key) => key.replace(/_(.)/g, (_, letter: string) => letter.toUpperCase()));

/** The keys of a map are the user's, and stay as they are. */
function mapped(value: object, shape: string, convert: typeof encode): Json {
  return Object.fromEntries(Object.entries(value).map(([key, it]) => [key, convert(it, shape.slice(4))]));
}

export function encode(value: unknown, shape = ""): unknown {
  // JSON would make it null, which means "no limit".
  if (typeof value === "number" && !Number.isFinite(value)) return String(value);
  if (typeof value !== "object" || value === null) return value;
  if (value instanceof Secret) return reveal(value);
  if (value instanceof Uint8Array) return { base64: Buffer.from(value).toString("base64") };
  if (Array.isArray(value)) return value.map((it) => encode(it, shape));
  if (shape.startsWith("Map:")) return mapped(value, shape, encode);
  const fields = Object.entries(value).filter(([, it]) => it !== undefined && it !== null);
  return Object.fromEntries(fields.map(([key, it]) => [snake(key), encode(it, shapes[shape]?.[snake(key)])]));
}

export function decode(value: unknown, shape = ""): unknown {
  if (typeof value === "string") return shape === "Date" ? new Date(value) : value;
  if (typeof value !== "object" || value === null) return value;
  if (Array.isArray(value)) return value.map((it) => decode(it, shape));
  if (shape.startsWith("Map:")) return mapped(value, shape, decode);
  const [fields, json, result] = [shapes[shape] ?? {}, value as Json, {} as Json];
  for (const key in json) result[camel(key)] = decode(json[key], fields[key]);
  for (const key in fields) {
    if (fields[key] !== "Twin") continue;
    const [text, exact] = [json[key], json[`${key}_base64`]] as (string | undefined)[];
    const get = (): Buffer => (exact ? Buffer.from(exact, "base64") : Buffer.from(text ?? ""));
    Object.defineProperty(result, `${camel(key)}Bytes`, { get });
  }
  return result;
}
