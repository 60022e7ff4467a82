// Running operations.

import { type Item, type NativeCall, type NativeClient } from "./native.js";
import { operations } from "./shapes.js";
import type { ErrorInfo, ExecResult, Progress, Text } from "./types.js";
import { CommandError, type Json, MarcotError, decode, encode } from "./wire.js";

/** Bytes to send. Web streams and Node's streams are iterables. */
export type Source = string | Uint8Array | Iterable<string | Uint8Array> | AsyncIterable<string | Uint8Array>;

export interface CallOptions {
  /** Ends the operation, which then rejects with the signal's reason. */
  signal?: AbortSignal;
}

export interface Listeners {
  /** Hears what a person should know. Default: `process.emitWarning`. */
  onNotice?: (message: string) => void;
  /** Hears how far pulls and copies have come. */
  onProgress?: (progress: Progress) => void;
  /** Hears what builds and set-up commands print. */
  onOutput?: (data: Buffer) => void;
}

export interface Message extends Json {
  type: string;
  data?: Buffer;
}

const CHUNK = 256 << 10;

export function argv(command: string | readonly Text[]): readonly Text[] {
  return typeof command === "string" ? ["sh", "-c", command] : command;
}

function warn(message: string): void {
  process.emitWarning(message, "MarcotNotice");
}

/** What a client and all of its sandboxes share. */
export class Session {
  constructor(
    private readonly native: NativeClient,
    readonly listeners: Listeners,
  ) {}

  start(operation: string, request: object, abort?: AbortSignal): Call {
    abort?.throwIfAborted();
    const [asked, reply] = operations[operation] ?? [];
    return new Call(this, this.native.start(operation, JSON.stringify(encode(request, asked))), reply, abort);
  }
}

export class Call {
  /** The event that `until` waited for. */
  opening: Json = {};
  #abort?: AbortSignal;
  readonly #cancel = (): void => {
    this.native.cancel();
  };

  constructor(
    readonly session: Session,
    private readonly native: NativeCall,
    private readonly reply?: string,
    abort?: AbortSignal,
  ) {
    this.#abort = abort;
    abort?.addEventListener("abort", this.#cancel, { once: true });
  }

  #parsed({ json, data }: Item): Message {
    const message = JSON.parse(json) as Message;
    if (message.type === "reply" || message.type === "error") {
      this.#abort?.throwIfAborted();
      this.#release();
    }
    if (message.type === "error") throw new MarcotError(message.error as ErrorInfo);
    if (data) message.data = data;
    return message;
  }

  #release(): void {
    this.#abort?.removeEventListener("abort", this.#cancel);
    this.#abort = undefined;
  }

  /** The next event, or after the last one the reply. */
  async next(): Promise<Message> {
    for (const { onNotice = warn, onProgress } = this.session.listeners; ; ) {
      const message = this.#parsed(await this.native.next());
      if (message.type === "notice") onNotice(message.message as string);
      else if (message.type === "progress") onProgress?.(payload(message, "Progress") as Progress);
      else return message;
    }
  }

  /** The reply. Events are kept for whoever reads them later. */
  async outcome<T>(): Promise<T> {
    return decode(this.#parsed(await this.native.outcome()).reply, this.reply) as T;
  }

  async close(): Promise<void> {
    this.#release();
    this.native.cancel();
    await this.native.outcome();
  }

  /** Says whether the operation still took it. */
  async send(input: Json, data?: Uint8Array): Promise<boolean> {
    return this.#parsed(await this.native.send(JSON.stringify(input), data)).type === "sent";
  }

  /** Says whether the operation took all of it. */
  async pour(source: Source): Promise<boolean> {
    if (typeof source === "string") return this.pour(Buffer.from(source));
    if (source instanceof Uint8Array) {
      for (let start = 0; start < source.length; start += CHUNK) {
        if (!(await this.send({}, source.subarray(start, start + CHUNK)))) return false;
      }
    } else {
      for await (const piece of source) if (!(await this.pour(piece))) return false;
    }
    return true;
  }

  async #through(last: string, content: Buffer[]): Promise<Message> {
    for (;;) {
      const message = await this.next();
      if (message.type === last) return message;
      if (message.type === "reply") {
        throw new MarcotError({ code: "internal", message: `the operation ended without \`${last}\`` });
      }
      if (message.type === "data" && message.data) content.push(message.data);
      if (message.type === "output" && message.data) this.session.listeners.onOutput?.(message.data);
    }
  }

  /** Whatever goes wrong meanwhile ends the operation too. */
  async #upTo(last: string, source?: Source, content: Buffer[] = []): Promise<Message> {
    try {
      const reading = this.#through(last, content);
      if (source === undefined) return await reading;
      const writing = this.pour(source).then((taken) => taken && this.send({ type: "end" }));
      return await Promise.race([reading, writing.then(() => reading)]);
    } catch (error) {
      await this.close();
      throw error;
    }
  }

  async until(event: string): Promise<this> {
    this.opening = await this.#upTo(event);
    return this;
  }

  async done(): Promise<void> {
    await this.#upTo("reply");
  }

  async read(): Promise<Buffer> {
    const content: Buffer[] = [];
    await this.#upTo("reply", undefined, content);
    return Buffer.concat(content);
  }

  /** The reply, or one field of it. */
  async ask<T>(field?: string, source?: Source): Promise<T> {
    const reply = decode((await this.#upTo("reply", source)).reply, this.reply) as Json;
    return (field ? reply[field] : reply) as T;
  }

  /** Unlike `ask`, it fails without a source. */
  write<T>(source: Source): Promise<T> {
    return this.ask(undefined, [source] as Source);
  }

  async execute(source?: Source, check?: boolean): Promise<ExecResult> {
    const result = await this.ask<ExecResult>(undefined, source);
    if (check && result.exitCode !== 0) throw new CommandError(result);
    return result;
  }
}

/** An event without its tag. */
export function payload(message: Message, shape: string): unknown {
  const fields: Json = { ...message };
  delete fields.type;
  return decode(fields, shape);
}
