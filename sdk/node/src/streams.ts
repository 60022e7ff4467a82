// Operations that go on while their caller reads and writes.

import { type Call, type Message, type Source, payload } from "./call.js";
import type { ExecResult, Signal, Stdio } from "./types.js";
import { MarcotError } from "./wire.js";

/** A piece of a command's output. It may end within a character. */
export interface Output {
  stream: Stdio;
  /** Counts stdout and stderr together. It skips what is no longer held. */
  offset: number;
  data: Buffer;
}

class Open implements AsyncDisposable {
  #closed = false;

  /** @internal */
  constructor(protected readonly call: Call) {}

  /** The next event with this tag, or nothing at the end. @internal */
  async take(tag: string): Promise<Message | undefined> {
    try {
      while (!this.#closed) {
        const message = await this.call.next();
        if (message.type === tag) return message;
        if (message.type === "reply" || message.type === "ended") break;
      }
    } catch (error) {
      if (!this.#closed) throw error;
    }
    return undefined;
  }

  /** Ends the operation. */
  close(): Promise<void> {
    this.#closed = true;
    return this.call.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

function reading(from: Open, cancel?: () => Promise<void>): ReadableStream<Uint8Array> {
  const pull = async (stream: ReadableStreamDefaultController<Uint8Array>): Promise<void> => {
    const data = (await from.take("data"))?.data;
    if (data) stream.enqueue(data);
    else stream.close();
  };
  return new ReadableStream({ pull, cancel }, { highWaterMark: 0 });
}

async function write(call: Call, data: Source): Promise<void> {
  if (await call.pour(data)) return;
  throw new MarcotError({ code: "invalid_state", message: "cannot write: the other end has gone" });
}

function writing(call: Call): WritableStream<string | Uint8Array> {
  return new WritableStream({
    write: (data) => write(call, data),
    close: async () => void (await call.send({ type: "end" })),
    abort: () => call.close(),
  });
}

export function readable(call: Call): ReadableStream<Uint8Array> {
  const open = new Open(call);
  return reading(open, () => open.close());
}

/** What an operation sends, one by one. Leaving the loop over it ends the operation. */
export class Feed<T> extends Open implements AsyncIterable<T> {
  /** @internal */
  constructor(
    call: Call,
    private readonly tag: string,
    private readonly shape: string,
  ) {
    super(call);
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<T, void> {
    try {
      for (let event; (event = await this.take(this.tag)); ) yield payload(event, this.shape) as T;
    } finally {
      await this.close();
    }
  }
}

/** A TCP connection in the guest. Closing `writable` ends that direction only. */
export class Connection extends Open {
  readonly readable = reading(this, () => this.close());
  readonly writable = writing(this.call);
}

/**
 * A running command. Read its output either by iterating over it, or from `stdout` and `stderr`.
 * Closing it kills the command, unless that was attached to or given an `id`.
 */
export class Job extends Open implements AsyncIterable<Output> {
  readonly id = this.call.opening.job as string;
  #stdin?: WritableStream<string | Uint8Array>;
  #split?: Record<Stdio, ReadableStream<Uint8Array>>;

  async *[Symbol.asyncIterator](): AsyncGenerator<Output, void> {
    for (let event; (event = await this.take("output")); ) {
      yield { stream: event.stream, offset: event.offset, data: event.data } as Output;
    }
  }

  /** For a command that was started with a stdin. */
  get stdin(): WritableStream<string | Uint8Array> {
    return (this.#stdin ??= writing(this.call));
  }

  /** While only one of `stdout` and `stderr` is read, the other is kept in memory, unless it is cancelled. */
  get stdout(): ReadableStream<Uint8Array> {
    return (this.#split ??= split(this)).stdout;
  }

  get stderr(): ReadableStream<Uint8Array> {
    return (this.#split ??= split(this)).stderr;
  }

  /** Writes to its stdin. */
  write(data: Source): Promise<void> {
    return write(this.call, data);
  }

  async closeStdin(): Promise<void> {
    await this.call.send({ type: "end" });
  }

  async resize(rows: number, columns: number): Promise<void> {
    await this.call.send({ type: "resize", rows, columns });
  }

  /** Signals its process group. KILL reaches every descendant. */
  signal(signal: Signal): Promise<void> {
    return this.call.session.start("signal", { sandbox: this.call.opening.sandbox, job: this.id, signal }).done();
  }

  /** Waits for its end. Output that has not been read is kept in memory, and can be read later. */
  wait(): Promise<ExecResult> {
    return this.call.outcome();
  }
}

function split(job: Job): Record<Stdio, ReadableStream<Uint8Array>> {
  const outputs = job[Symbol.asyncIterator]();
  // What each stream has been spared so far; nothing, once it is cancelled.
  const held: Partial<Record<Stdio, Buffer[]>> = { stdout: [], stderr: [] };
  let step: Promise<boolean> | undefined;
  const advance = async (): Promise<boolean> => {
    const { done, value } = await outputs.next();
    if (!done) held[value.stream]?.push(value.data);
    step = undefined;
    return !done;
  };
  const one = (name: Stdio): ReadableStream<Uint8Array> => {
    const pull = async (stream: ReadableStreamDefaultController<Uint8Array>): Promise<void> => {
      while (held[name]?.length === 0 && (await (step ??= advance())));
      const data = held[name]?.shift();
      if (data) stream.enqueue(data);
      else if (held[name]) stream.close();
    };
    return new ReadableStream({ pull, cancel: () => (held[name] = undefined) }, { highWaterMark: 0 });
  };
  return { stdout: one("stdout"), stderr: one("stderr") };
}
