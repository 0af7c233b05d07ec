import js from "@eslint/js";
import globals from "globals";

export default [{ files: ["hexp/**/*.js"], ...js.configs.recommended, languageOptions: { globals: globals.browser } }];
