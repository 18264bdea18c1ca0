// Package recipes holds the code of docs/recipes.md, with its tests. It is meant
// to be copied, not imported.
package recipes
