// For all JavaScript and TypeScript in the repository. Run it from the root, as `make lint` does.

import js from "@eslint/js";
import { defineConfig, globalIgnores } from "eslint/config";
import globals from "globals";
import ts from "typescript-eslint";

export default defineConfig(
  globalIgnores(["target", "dist", "**/node_modules", "sdk/node/{lib,build}"]),
  js.configs.recommended,
  { ignores: ["crates/**"], languageOptions: { globals: globals.nodeBuiltin } },
  // What a server gives to browsers. It takes control characters out of commands' output.
  { files: ["crates/**/*.js"], languageOptions: { globals: globals.browser }, rules: { "no-control-regex": "off" } },
  { files: ["tests/**/*.{js,cjs}"], languageOptions: { sourceType: "commonjs", globals: globals.node } },
  { files: ["**/*.{ts,mts}"], extends: [ts.configs.recommended] },
  {
    files: ["sdk/node/src/**/*.ts"],
    extends: [ts.configs.recommendedTypeChecked],
    languageOptions: { parserOptions: { projectService: true, tsconfigRootDir: import.meta.dirname } },
    rules: { "@typescript-eslint/explicit-module-boundary-types": "error" },
  },
);
