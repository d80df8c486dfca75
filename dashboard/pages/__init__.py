"""What each page shows. A page is a template with named parts, which its socket rereads and sends when they change."""
