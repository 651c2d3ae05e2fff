import js from "@eslint/js";

export default [
  js.configs.recommended,
  {
    // The page joins its scripts into one, so they share their top-level names. tsc checks those.
    languageOptions: { sourceType: "script" },
    rules: { "no-undef": "off", "no-unused-vars": ["error", { vars: "local" }] },
  },
];
