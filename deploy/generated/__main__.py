from generated import render_files

for path, text in render_files().items():
    path.write_text(text, "utf-8")
