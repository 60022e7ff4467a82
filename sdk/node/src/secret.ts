const values = new WeakMap<Secret, string>();

/** The value of a secret. It can be given to marcot, but not printed, cloned or turned into JSON. */
export class Secret {
  /** A function cannot be cloned, so neither can this. @internal */
  readonly toJSON = (): never => {
    throw new TypeError("a Secret cannot be serialised");
  };

  constructor(value: string) {
    values.set(this, value);
  }

  toString(): string {
    return "Secret(...)";
  }

  /** @internal */
  [Symbol.for("nodejs.util.inspect.custom")](): string {
    return this.toString();
  }

  /** Keeps other objects from passing for one. */
  declare private readonly brand: never;
}

export function reveal(secret: Secret): string | undefined {
  return values.get(secret);
}
